//! Raw results, saved as JSON Lines, and the statistics over them.

use crate::contender::{DEFAULT_PEERS, LIMIT, rank};
use crate::options::Options;
use anyhow::{Context, Result};
use harness::Report;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Round(Round),
    Settled(Settled),
}

/// One run of a workload by each allocator, back to back. Ratios are taken only within a round.
#[derive(Deserialize, Serialize)]
pub struct Round {
    pub workload: String,
    pub wall_seconds: f64,
    pub reports: BTreeMap<String, Report>,
}

/// What was resident once the allocator had had time to give memory back.
#[derive(Deserialize, Serialize)]
pub struct Settled {
    pub workload: String,
    pub allocator: String,
    pub afterwards: Afterwards,
    pub resident_bytes: usize,
}

/// What the program did meanwhile.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Afterwards {
    Idle,
    Busy,
}

/// One figure of a report.
pub type Figure = fn(&Report) -> Option<f64>;

pub const SECONDS: Figure = |report| Some(report.seconds);
pub const PEAK_RESIDENT: Figure = |report| Some(report.peak_resident_bytes as f64);

#[derive(Default)]
pub struct Results {
    rounds: Vec<Round>,
    settled: Vec<Settled>,
}

impl Results {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
        let mut results = Self::default();
        for (line, number) in text.lines().zip(1..) {
            results.push(serde_json::from_str(line).with_context(|| format!("{}:{number}", path.display()))?);
        }
        Ok(results)
    }

    pub fn push(&mut self, record: Record) {
        match record {
            Record::Round(round) => self.rounds.push(round),
            Record::Settled(settled) => self.settled.push(settled),
        }
    }

    pub fn filtered(mut self, options: &Options) -> Self {
        let wants_allocator = |name: &str| {
            !options.contenders_were_chosen
                || options.contenders.iter().any(|contender| contender.name == name)
        };
        self.rounds.retain(|round| options.wants_workload(&round.workload));
        self.rounds.iter_mut().for_each(|round| round.reports.retain(|name, _| wants_allocator(name)));
        self.settled.retain(|one| options.wants_workload(&one.workload) && wants_allocator(&one.allocator));
        self
    }

    /// In the order in which they first ran.
    pub fn workloads(&self) -> Vec<&str> {
        let timed = self.rounds.iter().map(|round| round.workload.as_str());
        distinct(timed.chain(self.settled.iter().map(|settled| settled.workload.as_str())))
    }

    /// The groups that are judged by time, each with its workloads.
    pub fn timed_groups(&self) -> Vec<(&str, Vec<&str>)> {
        let workloads = self.workloads();
        let members = |name| workloads.iter().copied().filter(|workload| group(workload) == name).collect();
        let groups = distinct(workloads.iter().map(|workload| group(workload))).into_iter();
        groups
            .filter(|name| !matches!(*name, "startup" | "tail" | "trim" | "idle" | "long"))
            .map(|name| (name, members(name)))
            .collect()
    }

    /// The known ones first, then the user's, then the limit.
    pub fn allocators(&self) -> Vec<&str> {
        let timed = self.rounds.iter().flat_map(|round| round.reports.keys());
        let mut names =
            distinct(timed.chain(self.settled.iter().map(|one| &one.allocator)).map(String::as_str));
        names.sort_by_key(|&name| (name == LIMIT, rank(name).unwrap_or(usize::MAX)));
        names
    }

    pub fn rounds_of(&self, workload: &str) -> impl Iterator<Item = &Round> {
        self.rounds.iter().filter(move |round| round.workload == workload)
    }

    pub fn reports(&self, workload: &str, allocator: &str) -> impl Iterator<Item = &Report> {
        self.rounds_of(workload).filter_map(|round| round.reports.get(allocator))
    }

    pub fn median(&self, workload: &str, allocator: &str, figure: Figure) -> Option<f64> {
        median(self.reports(workload, allocator).filter_map(figure))
    }

    /// `allocator`'s figure over `other`'s, for each round that has both.
    pub fn ratios(&self, workload: &str, allocator: &str, other: &str, figure: Figure) -> Vec<f64> {
        let ratio =
            |round: &Round| Some(figure(round.reports.get(allocator)?)? / figure(round.reports.get(other)?)?);
        self.rounds_of(workload).filter_map(ratio).collect()
    }

    pub fn ratio(&self, workload: &str, allocator: &str, other: &str, figure: Figure) -> Option<f64> {
        median(self.ratios(workload, allocator, other, figure))
    }

    /// The default peer beside which `allocator` looks slowest. Going by paired ratios keeps a peer that ran
    /// in other rounds from winning through the machine's mood.
    pub fn best_peer(&self, workload: &str, allocator: &str) -> Option<&'static str> {
        let ratios = DEFAULT_PEERS.map(|peer| Some((self.ratio(workload, allocator, peer, SECONDS)?, peer)));
        ratios.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, peer)| peer)
    }

    pub fn settled(&self, workload: &str, allocator: &str, afterwards: Afterwards) -> Option<f64> {
        let matches = |one: &&Settled| {
            one.workload == workload && one.allocator == allocator && one.afterwards == afterwards
        };
        median(self.settled.iter().filter(matches).map(|one| one.resident_bytes as f64))
    }
}

pub fn group(workload: &str) -> &str {
    workload.split_once('/').map_or(workload, |(group, _)| group)
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::BTreeSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

/// Nothing if any workload lacks its value: a mean over the rest could not be compared with others.
pub fn geometric_mean(workloads: &[&str], value: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let sum: f64 = workloads.iter().map(|workload| value(workload).map(f64::ln)).sum::<Option<_>>()?;
    Some((sum / workloads.len() as f64).exp())
}

#[test]
fn ratios_are_paired_within_rounds() {
    let mut results = Results::default();
    for times in [
        &[("tensorheap", 1.0), ("mimalloc", 2.0), ("glibc", 4.0)][..],
        &[("tensorheap", 2.0), ("mimalloc", 1.0), ("glibc", 8.0)],
        &[("tensorheap", 9.0), ("mimalloc", 12.0), ("glibc-tuned", 1.0)],
        &[("jemalloc", 0.1)],
    ] {
        let report =
            |&(name, seconds): &(&str, f64)| (name.to_owned(), Report { seconds, ..Report::default() });
        let reports = times.iter().map(report).collect();
        results.push(Record::Round(Round { workload: "a/b".into(), wall_seconds: 0.0, reports }));
    }
    // The ratio of the medians would be 1.
    assert_eq!(results.ratio("a/b", "tensorheap", "mimalloc", SECONDS), Some(0.75));
    assert_eq!(results.best_peer("a/b", "tensorheap"), Some("mimalloc"));
}
