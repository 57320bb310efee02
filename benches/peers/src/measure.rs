//! Runs the processes: timed ones one at a time, and then those that wait to give memory back.

use crate::binaries::{Workload, output};
use crate::contender::{Contender, LIMIT};
use crate::options::{Options, Settle};
use crate::results::{Afterwards, Record, Results, Round, Settled, group};
use anyhow::{Context, Result, ensure};
use harness::{GIB, MIB, Report, WarmPages};
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Instant;

/// The most that processes may hold between them while they wait side by side.
const WAITING_BYTES: usize = 4 * GIB;

/// The results, with those saved before, and how many runs failed.
pub fn run(options: &Options, workloads: &[Workload]) -> Result<(Results, usize)> {
    let (mut results, mut file) = (Results::default(), None);
    if let Some(path) = &options.save {
        let opened = File::options().append(true).create(true).open(path);
        file = Some(opened.with_context(|| format!("opening {}", path.display()))?);
        results = Results::read(path)?;
    }
    let mut session = Session { options, results, file, start: Instant::now(), failures: 0 };
    if !(session.time_all(workloads)? && session.settle_all(workloads)?) {
        eprintln!("out of time; go on with --save and --resume");
    }
    Ok((session.results, session.failures))
}

struct Session<'a> {
    options: &'a Options,
    results: Results,
    file: Option<File>,
    start: Instant,
    failures: usize,
}

impl<'a> Session<'a> {
    /// Returns whether there was time for all. Each pass goes over every workload, so that a slow spell of
    /// the machine spoils one round of many workloads and not many rounds of one.
    fn time_all(&mut self, workloads: &[Workload]) -> Result<bool> {
        for pass in 0..self.options.rounds {
            for workload in workloads {
                let contenders = self.contenders(workload.has_limit);
                let has_all =
                    |round: &&Round| contenders.iter().all(|one| round.reports.contains_key(&one.name));
                let done: Vec<_> = self.results.rounds_of(&workload.name).filter(has_all).collect();
                if self.options.resume && done.len() > pass {
                    continue;
                }
                if !self.has_time_for(done.last().map_or(0.0, |round| round.wall_seconds)) {
                    return Ok(false);
                }
                let round = self.time_round(workload, contenders, done.len());
                eprintln!("round {}: {} took {:.1} s", pass + 1, workload.name, round.wall_seconds);
                self.record(Record::Round(round))?;
            }
        }
        Ok(true)
    }

    fn time_round(&mut self, workload: &Workload, mut contenders: Vec<&Contender>, number: usize) -> Round {
        let start = Instant::now();
        // Nobody is always first, or always after the same neighbour.
        let first = (number / 2).checked_rem(contenders.len()).unwrap_or(0);
        contenders.rotate_left(first);
        if number % 2 == 1 {
            contenders.reverse();
        }
        let live_bytes = workload.census.peak_live_bytes.unwrap_or(0);
        let mut reports = BTreeMap::new();
        for contender in contenders {
            let earlier = self.results.reports(&workload.name, &contender.name).last();
            let expected_bytes = earlier.map_or(live_bytes / 2 * 3, |report| report.peak_resident_bytes);
            // Some virtual machines hand free pages to their host, and the first touch of one is then far slower.
            drop(WarmPages::new(expected_bytes + expected_bytes / 16 + 32 * MIB));
            if let Some(mut report) = self.unless_failed(time_one(workload, contender)) {
                report.peak_live_bytes.get_or_insert(live_bytes);
                reports.insert(contender.name.clone(), report);
            }
        }
        Round { workload: workload.name.clone(), wall_seconds: start.elapsed().as_secs_f64(), reports }
    }

    /// Returns whether there was time for all. Nothing is timed here, so processes wait side by side.
    fn settle_all(&mut self, workloads: &[Workload]) -> Result<bool> {
        let mut wanted = Vec::new();
        for workload in workloads {
            let kinds: &[Afterwards] = match (self.options.settle, group(&workload.name)) {
                (Settle::Spikes | Settle::All, "spike") => &[Afterwards::Idle, Afterwards::Busy],
                (Settle::All, _) => &[Afterwards::Idle],
                _ => &[],
            };
            for contender in self.contenders(false) {
                wanted.extend(kinds.iter().map(|&afterwards| (workload, contender, afterwards)));
            }
        }
        if self.options.resume {
            wanted.retain(|(workload, one, kind)| {
                self.results.settled(&workload.name, &one.name, *kind).is_none()
            });
        }

        let mut wanted = wanted.into_iter();
        let mut waiting = VecDeque::new();
        while self.has_time_for(harness::SETTLING_TIME.as_secs_f64())
            && let Some((workload, contender, afterwards)) = wanted.next()
        {
            waiting.extend(self.unless_failed(Waiting::start(workload, contender, afterwards)));
            while waiting.iter().map(|process| process.peak_bytes).sum::<usize>() > WAITING_BYTES {
                self.collect(waiting.pop_front())?;
            }
        }
        self.collect(waiting)?;
        Ok(wanted.len() == 0)
    }

    fn collect(&mut self, processes: impl IntoIterator<Item = Waiting>) -> Result<()> {
        for process in processes {
            if let Some(settled) = self.unless_failed(process.finish()) {
                self.record(Record::Settled(settled))?;
            }
        }
        Ok(())
    }

    fn contenders(&self, with_limit: bool) -> Vec<&'a Contender> {
        self.options.contenders.iter().filter(|contender| with_limit || contender.name != LIMIT).collect()
    }

    fn has_time_for(&self, seconds: f64) -> bool {
        self.start.elapsed().as_secs_f64() + seconds <= self.options.seconds
    }

    /// One allocator's crash should not cost the others their measurements.
    fn unless_failed<T>(&mut self, result: Result<T>) -> Option<T> {
        self.failures += usize::from(result.is_err());
        result.inspect_err(|error| eprintln!("error: {error:#}")).ok()
    }

    fn record(&mut self, record: Record) -> Result<()> {
        if let Some(file) = &mut self.file {
            file.write_all((serde_json::to_string(&record)? + "\n").as_bytes())?;
        }
        self.results.push(record);
        Ok(())
    }
}

fn checked_report(json: &str, workload: &Workload, contender: &Contender) -> Result<Report> {
    let report: Report = serde_json::from_str(json)?;
    let (found, expected) = (report.checksum, workload.census.checksum);
    ensure!(
        found == expected,
        "{} under {} has checksum {found}, not {expected}",
        workload.name,
        contender.name
    );
    Ok(report)
}

fn time_one(workload: &Workload, contender: &Contender) -> Result<Report> {
    let json = output(workload.command(contender)?.args((contender.name == LIMIT).then_some("--limit")))?;
    checked_report(&json, workload, contender)
}

/// A process that has done its work, and will say what is resident once it has waited.
struct Waiting {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    peak_bytes: usize,
    settled: Settled,
}

impl Waiting {
    fn start(workload: &Workload, contender: &Contender, afterwards: Afterwards) -> Result<Self> {
        let option = match afterwards {
            Afterwards::Idle => "--then-idle",
            Afterwards::Busy => "--then-busy",
        };
        let mut child = workload.command(contender)?.arg(option).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        let (name, allocator) = (workload.name.clone(), contender.name.clone());
        let settled = Settled { workload: name, allocator, afterwards, resident_bytes: 0 };
        let mut waiting = Self { child, lines, peak_bytes: 0, settled };
        waiting.peak_bytes = checked_report(&waiting.line()?, workload, contender)?.peak_resident_bytes;
        Ok(waiting)
    }

    fn line(&mut self) -> Result<String> {
        let Settled { workload, allocator, .. } = &self.settled;
        Ok(self.lines.next().with_context(|| format!("{workload} under {allocator} ended early"))??)
    }

    fn finish(mut self) -> Result<Settled> {
        let resident_bytes = self.line()?.parse()?;
        let status = self.child.wait()?;
        ensure!(status.success(), "{} under {}: {status}", self.settled.workload, self.settled.allocator);
        Ok(Settled { resident_bytes, ..self.settled })
    }
}
