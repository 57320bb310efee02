//! `estimate`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::str::FromStr;

use crate::trace::{Bytes, Change, Estimate, Fit, OpTrace, Operator, Plain, Rule, Shortfall, TensorInfo};
use crate::{Error, Result};
use clap::Args;
use indicatif::HumanCount;
use serde::Serialize;
use serde_json::{Value, json};

use super::Common;
use super::files::{self, Source};
use super::model::{Job, Recorded};
use super::report::{self, counted, share};
use super::verdict::{self, Gpu, Verdict};

/// How many operators the report names as the sources of the peak.
const TOP_OPERATORS: usize = 6;
const TOP_TENSORS: usize = 10;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    gpu: Gpu,
    /// Fit into this much by recomputing: a share of the peak (50%) or a size (8GiB)
    #[arg(long, value_name = "SHARE|BYTES", allow_hyphen_values = true, conflicts_with = "gpu")]
    budget: Option<Budget>,
    /// The trace's device to report on, such as cuda:0 [default: the one with the highest peak]
    #[arg(long)]
    device: Option<String>,
    /// How many of the largest tensors at the peak to list [default: 10, or none with --model]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Also list the signed change of every operator
    #[arg(long)]
    changes: bool,
    /// Give each call of an operator a workspace, such as aten.convolution=64MiB; may be repeated
    #[arg(long, value_name = "OP=BYTES", value_parser = workspace)]
    workspace: Vec<(String, Bytes)>,
    #[command(flatten)]
    job: Job,
}

#[derive(Clone, Copy)]
enum Budget {
    Percent(f64),
    Size(Bytes),
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let budget = match text.trim().strip_suffix('%') {
            Some(number) => number
                .trim()
                .parse()
                .ok()
                .filter(|share| (0.0..f64::INFINITY).contains(share))
                .map(Self::Percent),
            None => text.parse().ok().map(Self::Size),
        };
        budget.ok_or_else(|| "a budget is a share of the peak such as 50%, or a size such as 8GiB".into())
    }
}

impl Budget {
    fn bytes(self, peak: u64) -> u64 {
        match self {
            // In whole millionths, so that 100% is the peak itself however large that is.
            Self::Percent(percent) => {
                let millionths = u128::from((percent * 1e4).round() as u64);
                (u128::from(peak) * millionths / 1_000_000).try_into().unwrap_or(u64::MAX)
            }
            Self::Size(Bytes(bytes)) => bytes,
        }
    }
}

fn workspace(text: &str) -> Result<(String, Bytes)> {
    let form = || Error::InvalidArgument("expected OP=BYTES, such as aten.convolution=64MiB".into());
    let (operator, bytes) = text.rsplit_once('=').ok_or_else(form)?;
    Ok((operator.trim().into(), bytes.parse()?))
}

/// Everything that the report, the JSON and the picture show.
struct Findings<'a> {
    trace: &'a OpTrace,
    /// As in the file: without the `del` of each workspace.
    operators: usize,
    estimate: Estimate<'a>,
    at_peak: Vec<TensorInfo<'a>>,
    /// `None` for a step beyond the simulated device.
    reserved_bytes: Option<u64>,
    verdict: Verdict,
    model: Option<Recorded>,
    /// The budget in bytes, and how the step fares under it.
    budget: Option<(u64, Result<Fit, Shortfall<'a>>)>,
}

pub fn run(options: &Options, out: &mut dyn Write) -> Result<()> {
    let (source, mut trace, model) = match &options.job.model {
        Some(name) => {
            let (trace, model) = options.job.record(name, options.gpu)?;
            (Source::named(name), trace, Some(model))
        }
        None => {
            let source = Source::new(&options.common)?;
            let trace = source.read(|reader| OpTrace::read(reader))?;
            (source, trace, None)
        }
    };
    let operators = trace.len();
    for (name, Bytes(bytes)) in &options.workspace {
        if !trace.operators().any(|operator| operator.name() == name) {
            return Err(Error::InvalidArgument(format!(
                "--workspace: {source} has no operator named {name:?}"
            )));
        }
        trace = trace.with_rule(name, |_| Rule::Workspace(*bytes))?;
    }
    let estimate =
        options.device.as_ref().map_or_else(|| Ok(trace.estimate()), |name| trace.estimate_on(name))?;

    let mut reserved = Vec::new();
    let mut progress = report::progress_to("reserving", trace.len());
    let reserved_bytes = estimate.reserved_bytes_with(|operator, bytes| {
        progress(operator);
        if options.common.plot.is_some() && reserved.last().is_none_or(|&(_, last)| last != bytes) {
            reserved.push((operator, bytes));
        }
    });
    drop(progress);
    let reserved_bytes = reserved_bytes
        .inspect_err(|error| report::warn(&format!("reserved bytes are unknown: {error}")))
        .ok();
    let budget = options.budget.map(|budget| {
        let bytes = budget.bytes(estimate.peak_bytes());
        (bytes, estimate.fit_with(bytes, report::progress_to("fitting the budget", trace.len())))
    });
    let (at_peak, allocations) = (estimate.live_at_peak(), estimate.allocations()?);
    let findings = Findings {
        trace: &trace,
        operators,
        estimate,
        verdict: Verdict::new(&at_peak, &allocations, options.gpu),
        model,
        at_peak,
        reserved_bytes,
        budget,
    };

    if options.common.json {
        findings.json(options, out)?;
    } else {
        findings.print(options, &source, out)?;
    }
    if let Some(path) = &options.common.plot {
        let mut plot = estimate.plot(&source.title());
        if findings.is_pytorch(options) {
            plot = plot.curve("PyTorch reserves", verdict::curve(&trace, &allocations));
        } else if reserved_bytes.is_some() {
            plot = plot.curve("reserved", reserved);
        }
        if let Some((_, Ok(fit))) = &findings.budget {
            plot = plot.curve("with recomputation", fit.resident_bytes.iter().copied().enumerate());
        }
        files::save_plot(path, &plot)?;
    }
    match &findings.budget {
        Some((_, Err(shortfall))) => Err(Error::other(format!("{source}: {shortfall}"))),
        _ => Ok(()),
    }
}

impl Findings<'_> {
    /// Whether the question is about PyTorch's allocator.
    fn is_pytorch(&self, options: &Options) -> bool {
        self.model.is_some() || options.gpu.gpu.is_some() || self.verdict.has_roles()
    }

    fn print(&self, options: &Options, source: &Source, out: &mut dyn Write) -> io::Result<()> {
        match &self.model {
            Some(model) => model.introduce(&options.job, source, out)?,
            None => self.print_totals(source, out)?,
        }
        if self.is_pytorch(options) {
            self.verdict.print(out)?;
        }
        if let Some(model) = &self.model {
            model.conclude(&options.job, out)?;
        }
        if let Some((_, Ok(fit))) = &self.budget {
            print_fit(out, fit)?;
        }
        if !self.at_peak.is_empty() && (self.model.is_none() || options.top.is_some()) {
            self.print_sources(out)?;
            self.print_largest(options.top.unwrap_or(TOP_TENSORS), out)?;
        }
        if options.changes { self.print_changes(out) } else { Ok(()) }
    }

    fn print_totals(&self, source: &Source, out: &mut dyn Write) -> io::Result<()> {
        let (estimate, peak) = (self.estimate, self.estimate.peak_bytes());
        let operators = counted(self.operators as u64, "operator");
        writeln!(out, "{source}: {operators}, memory on {:.40}", Plain(estimate.device()))?;

        let row =
            |name: &str, bytes, note| [name.into(), Bytes(bytes).to_string(), counted(bytes, "byte"), note];
        let mut rows = vec![
            row("peak", peak, estimate.peak_operator().map(place).unwrap_or_default()),
            row("final", estimate.final_bytes(), String::new()),
        ];
        if let Some(bytes) = self.reserved_bytes {
            rows.push(row(
                "reserved",
                bytes,
                format!("by tensorheap's GPU allocator; the peak uses {}", share(peak, bytes)),
            ));
        }
        if let Some((bytes, _)) = self.budget {
            rows.push(row("budget", bytes, format!("{} of the peak", share(bytes, peak))));
        }
        for other in self.trace.estimates().iter().filter(|other| other.device() != estimate.device()) {
            let name = format!("peak on {:.40}", Plain(other.device()));
            rows.push(row(&name, other.peak_bytes(), format!("final {}", Bytes(other.final_bytes()))));
        }
        report::table(out, "<>><", &rows)
    }

    fn print_changes(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\n  {:>9}   {:>16}   {:>16}   operator", "line", "change", "live bytes")?;
        for Change { operator, change_bytes, live_bytes } in self.estimate.changes() {
            let (line, name) = (operator.line(), Plain(operator.name()));
            writeln!(out, "  {line:>9}   {change_bytes:>+16}   {live_bytes:>16}   {name:.80}")?;
        }
        Ok(())
    }

    fn print_sources(&self, out: &mut dyn Write) -> io::Result<()> {
        let peak = self.estimate.peak_bytes();
        let mut sources = self.sources();
        if sources.len() > TOP_OPERATORS + 1 {
            let rest = sources.split_off(TOP_OPERATORS);
            let (tensors, bytes) =
                rest.iter().fold((0, 0), |sum, rest| (sum.0 + rest.tensors, sum.1 + rest.bytes));
            sources.push(PeakSource { op: "(all others)", tensors, bytes });
        }
        let mut rows = vec![["the peak comes from", "tensors", "size", "share", ""].map(String::from)];
        rows.extend(sources.iter().map(|&PeakSource { op, tensors, bytes }| {
            [
                format!("{:.40}", Plain(op)),
                HumanCount(tensors).to_string(),
                Bytes(bytes).to_string(),
                share(bytes, peak),
                report::bar(bytes, peak),
            ]
        }));
        report::table(out, "<>>><", &rows)
    }

    fn print_largest(&self, count: usize, out: &mut dyn Write) -> io::Result<()> {
        let mut rows = vec![["largest at the peak", "size", "type", "made on"].map(String::from)];
        rows.extend(self.at_peak.iter().take(count).map(|tensor| {
            let (name, dtype, shape) = (Plain(tensor.name()), tensor.dtype(), tensor.shape());
            [
                format!("{name:.48}"),
                Bytes(tensor.bytes()).to_string(),
                format!("{dtype}{shape:?}"),
                place(tensor.made_by()),
            ]
        }));
        if count > 0 { report::table(out, "<><<", &rows) } else { Ok(()) }
    }

    /// The peak, summed by the operator that made each part, largest first.
    fn sources(&self) -> Vec<PeakSource<'_>> {
        let mut sums = BTreeMap::new();
        for tensor in &self.at_peak {
            let op = tensor.made_by().name();
            let sum = sums.entry(op).or_insert(PeakSource { op, tensors: 0, bytes: 0 });
            (sum.tensors, sum.bytes) = (sum.tensors + 1, sum.bytes + tensor.bytes());
        }
        let mut sources: Vec<_> = sums.into_values().collect();
        sources.sort_by_key(|source| Reverse(source.bytes));
        sources
    }

    fn json(&self, options: &Options, out: &mut dyn Write) -> io::Result<()> {
        let place = |operator: Operator<'_>| json!({ "line": operator.line(), "op": operator.name() });
        let totals = |of: &Estimate<'_>| json!({ "device": of.device(), "peak_bytes": of.peak_bytes(), "final_bytes": of.final_bytes() });
        let largest = self.at_peak.iter().take(options.top.unwrap_or(TOP_TENSORS)).map(|tensor| {
            json!({
                "name": tensor.name(),
                "bytes": tensor.bytes(),
                "shape": tensor.shape(),
                "dtype": tensor.dtype(),
                "made_by": place(tensor.made_by()),
            })
        });
        let mut summary = json!({
            "operators": self.operators,
            "reserved_bytes": self.reserved_bytes,
            "peak_at": self.estimate.peak_operator().map(place),
            "peak_by_operator": self.sources(),
            "largest_at_peak": Value::from_iter(largest),
            "devices": Value::from_iter(self.trace.estimates().iter().map(totals)),
        });
        report::extend(&mut summary, totals(&self.estimate));
        report::extend(&mut summary, json!(self.verdict));
        report::extend(
            &mut summary,
            self.model.as_ref().map_or(Value::Null, |model| model.json(&options.job)),
        );
        if let Some((bytes, outcome)) = &self.budget {
            report::extend(&mut summary, json!({ "budget_bytes": bytes, "fits": outcome.is_ok() }));
            let details = match outcome {
                Ok(fit) => json!({
                    "compute_ratio": fit.compute_ratio,
                    "costs_from_bytes": fit.costs_from_bytes,
                    "peak_in_budget_bytes": fit.peak_bytes,
                    "evictions": fit.evictions,
                    "recomputations": fit.recomputations,
                }),
                Err(short) => {
                    json!({ "needed_bytes": short.needed_bytes, "needed_at": short.operator.map(place) })
                }
            };
            report::extend(&mut summary, details);
        }
        let changes = self.estimate.changes().map(|change| JsonChange {
            line: change.operator.line(),
            op: change.operator.name(),
            change_bytes: change.change_bytes,
            live_bytes: change.live_bytes,
        });
        report::json(out, &JsonReport { summary, changes: options.changes.then(|| changes.collect()) })
    }
}

fn print_fit(out: &mut dyn Write, fit: &Fit) -> io::Result<()> {
    if fit.recomputations == 0 {
        return writeln!(out, "\nIt fits the budget with no recomputation.");
    }
    let (evictions, reruns) =
        (counted(fit.evictions, "eviction"), counted(fit.recomputations, "recomputation"));
    writeln!(
        out,
        "\nIt fits the budget for {:.3} times the compute: {evictions}, {reruns}.",
        fit.compute_ratio
    )?;
    if fit.costs_from_bytes {
        writeln!(out, "Costs are missing from the trace, so bytes touched stand in for them.")?;
    }
    Ok(())
}

fn place(operator: Operator<'_>) -> String {
    format!("line {}, {:.48}", operator.line(), Plain(operator.name()))
}

#[derive(Serialize)]
struct PeakSource<'a> {
    op: &'a str,
    tensors: u64,
    bytes: u64,
}

/// The changes stay out of the `Value`, where a million of them would take a gigabyte.
#[derive(Serialize)]
struct JsonReport<'a> {
    #[serde(flatten)]
    summary: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<Vec<JsonChange<'a>>>,
}

#[derive(Serialize)]
struct JsonChange<'a> {
    line: u64,
    op: &'a str,
    change_bytes: i64,
    live_bytes: u64,
}
