//! Operator traces: any text is refused with its line, or estimated as a plain model of the format has it.

#![no_main]

use arbitrary::Arbitrary;
use tensorheap::trace::{OpTrace, Rule};

mod trace_text;

/// Tensors are named by number, in order of definition. Inputs choose among those so far.
#[derive(Arbitrary, Debug)]
enum Line {
    Argument(Output),
    Compute { inputs: [Option<u8>; 2], outputs: [Option<Output>; 2], in_place: bool, cost_ns: Option<u64> },
    Del(u8),
    Clear(u8),
}

#[derive(Arbitrary, Debug)]
struct Output {
    extent: u8,
    wide: bool,
    alias_of: Option<u8>,
}

#[derive(Arbitrary, Debug)]
struct Case {
    style: trace_text::Style,
    budget_share: u8,
    /// Leaves wrong lines out. Otherwise few traces would get past their first ones.
    careful: bool,
    #[arbitrary(with = trace_text::all_that_follow)]
    lines: Vec<Line>,
}

/// A name. Nothing is counted: a storage is live if any name on it is still defined or held.
#[derive(Clone)]
struct Tensor {
    storage: usize,
    bytes: u64,
    defined: bool,
    held: bool,
}

#[derive(Clone, Default)]
struct Model {
    tensors: Vec<Tensor>,
    lines: Vec<String>,
    live_bytes: Vec<u64>,
    first_wrong: Option<usize>,
}

impl Model {
    fn add(&mut self, line: &Line) {
        let (mut op, mut inputs, mut outputs, mut cost) = ("f", Vec::new(), Vec::new(), String::new());
        match line {
            Line::Argument(output) => (op, outputs) = ("argument", vec![self.define(output, true)]),
            Line::Compute { inputs: read, outputs: made, in_place, cost_ns } => {
                inputs.extend(read.iter().flatten().map(|&pick| self.name(pick, |_, tensor| tensor.defined)));
                outputs.extend(made.iter().flatten().map(|output| self.define(output, false)));
                cost.extend(cost_ns.map(|ns| format!(r#","cost_ns":{ns}"#)));
                op = if *in_place { "f_" } else { op };
            }
            Line::Del(pick) => {
                op = "del";
                inputs.push(self.name(*pick, |_, tensor| std::mem::take(&mut tensor.defined)));
            }
            Line::Clear(pick) => {
                op = "clear";
                inputs.push(self.name(*pick, |_, tensor| std::mem::take(&mut tensor.held)));
            }
        }
        let (inputs, outputs) = (inputs.join(","), outputs.join(","));
        self.lines.push(format!(r#"{{"op":"{op}","inputs":[{inputs}],"outputs":[{outputs}]{cost}}}"#));
        let owners = self.tensors.iter().enumerate().filter(|&(number, _)| self.is_live(number));
        self.live_bytes.push(owners.map(|(_, owner)| owner.bytes).sum());
    }

    fn is_live(&self, storage: usize) -> bool {
        self.tensors.iter().any(|tensor| tensor.storage == storage && (tensor.defined || tensor.held))
    }

    fn number(&self, pick: u8) -> usize {
        usize::from(pick) % self.tensors.len().max(1)
    }

    /// Names a tensor. The line is wrong unless it exists and `allowed`, which also learns if it is live.
    fn name(&mut self, pick: u8, allowed: impl FnOnce(bool, &mut Tensor) -> bool) -> String {
        let number = self.number(pick);
        let live = self.tensors.get(number).is_some_and(|tensor| self.is_live(tensor.storage));
        if !self.tensors.get_mut(number).is_some_and(|tensor| allowed(live, tensor)) {
            self.first_wrong.get_or_insert(self.lines.len());
        }
        format!("\"<{number}>\"")
    }

    fn define(&mut self, &Output { extent, wide, alias_of }: &Output, held: bool) -> String {
        let number = self.tensors.len();
        let alias = alias_of.map(|pick| format!(r#","alias_of":{}"#, self.name(pick, |live, _| live)));
        let base = alias_of.and_then(|pick| self.tensors.get(self.number(pick)));
        let (dtype, size) = if wide { ("torch.float64", 8) } else { ("u8", 1) };
        let (storage, bytes) = (base.map_or(number, |base| base.storage), 3 * size * u64::from(extent));
        self.tensors.push(Tensor { storage, bytes, defined: true, held });
        format!(
            r#"{{"name":"<{number}>","shape":[3,{extent}],"dtype":"{dtype}"{}}}"#,
            alias.unwrap_or_default()
        )
    }
}

fn live_bytes(trace: &OpTrace) -> Vec<u64> {
    trace.estimate().changes().map(|change| change.live_bytes).collect()
}

/// What holds for every trace that was accepted.
fn exercise(trace: &OpTrace, budget_share: u8) {
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    assert_eq!(live_bytes(&OpTrace::read(&text[..]).unwrap()), live_bytes(trace));
    assert_eq!(live_bytes(&trace.with_rule("f", |_| Rule::AsTraced).unwrap()), live_bytes(trace));

    let estimate = trace.estimate();
    let peak = estimate.peak_bytes();
    assert_eq!(live_bytes(trace).into_iter().max(), Some(peak));
    assert_eq!(estimate.live_at_peak().iter().map(|tensor| tensor.bytes()).sum::<u64>(), peak);
    trace_text::check_plot(&estimate.plot("fuzz"));
    // The simulator's time grows with the pages.
    if peak < 1 << 30 {
        assert!(estimate.reserved_bytes().unwrap() >= peak);
    }

    let whole = estimate.fit(peak).unwrap();
    assert_eq!((whole.peak_bytes, whole.compute_ratio), (peak, 1.0));
    let budget = (u128::from(peak) * u128::from(budget_share) / 256) as u64;
    match estimate.fit(budget) {
        Ok(fit) => assert!(fit.peak_bytes <= budget && (1.0..f64::INFINITY).contains(&fit.compute_ratio)),
        Err(shortfall) => assert!(shortfall.needed_bytes.is_none_or(|needed| needed > budget)),
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let mut model = Model::default();
    for line in &case.lines {
        let before = model.clone();
        model.add(line);
        if case.careful && model.first_wrong.is_some() {
            model = before;
        }
    }
    let text = case.style.save(model.lines.into_iter());
    let read = trace_text::line_of(OpTrace::read(&text[..]));
    read.iter().for_each(|trace| exercise(trace, case.budget_share));
    if case.style.is_faithful() && !model.live_bytes.is_empty() {
        let expected = model.first_wrong.map_or(Ok(model.live_bytes), |index| Err(case.style.line(index)));
        assert_eq!(read.map(|trace| live_bytes(&trace)), expected);
    }
});
