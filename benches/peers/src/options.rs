//! The command line.

use crate::contender::Contender;
use anyhow::{Result, bail, ensure};
use lexopt::prelude::*;
use std::path::PathBuf;

const HELP: &str = "\
peers [run]         build, measure and print the tables
peers build         only build, fetch the model and count live bytes
peers report FILE   print the tables from saved results

  -w, --workloads LIST   those whose `group/name` contains an item; `synthetic` is all but `real`;
                         `long/` runs only if it is named [all]
  -a, --allocators LIST  tensorheap, glibc, mimalloc, jemalloc, snmalloc, rusty_alloc, tcmalloc,
                         mimalloc-tuned, glibc-tuned, limit, or all; NAME+lto is built with LTO [all]
      --rival 'LABEL=[VARIABLE=VALUE ...] ALLOCATOR|PATH'
                         one more: an allocator with other settings, or a saved workload binary
  -r, --rounds N         timed runs of each [5]
      --idle             resident memory after 2 s for every workload, not only for spikes
      --no-idle          not even for spikes
      --no-build         use the binaries as they are
      --save FILE        append the raw results, and report on all that the file holds
      --resume           count what the file holds as done
      --seconds S        start no round that is expected to end later than this
      --subject NAME     whom the first table is about [tensorheap]
      --chart FILE       write an SVG chart of time against memory
";

pub enum Command {
    Run,
    Build,
    Report(PathBuf),
}

/// For which workloads to wait and see how much memory goes back.
#[derive(Clone, Copy, PartialEq)]
pub enum Settle {
    None,
    Spikes,
    All,
}

pub struct Options {
    pub command: Command,
    workloads: Vec<String>,
    pub contenders: Vec<Contender>,
    /// Whether the user named them, so that saved results of others are left out.
    pub contenders_were_chosen: bool,
    pub rounds: usize,
    pub settle: Settle,
    pub build: bool,
    pub save: Option<PathBuf>,
    pub resume: bool,
    pub seconds: f64,
    pub subject: String,
    pub chart: Option<PathBuf>,
}

impl Options {
    pub fn from_command_line() -> Result<Self> {
        let mut options = Self {
            command: Command::Run,
            workloads: Vec::new(),
            contenders: Vec::new(),
            contenders_were_chosen: false,
            rounds: 5,
            settle: Settle::Spikes,
            build: true,
            save: None,
            resume: false,
            seconds: f64::INFINITY,
            subject: "tensorheap".to_owned(),
            chart: None,
        };
        let mut rivals = Vec::new();
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Value(word) if word == "run" => options.command = Command::Run,
                Value(word) if word == "build" => options.command = Command::Build,
                Value(word) if word == "report" => options.command = Command::Report(parser.value()?.into()),
                Short('w') | Long("workloads") => {
                    options.workloads.extend(parser.value()?.string()?.split(',').map(str::to_owned));
                }
                Short('a') | Long("allocators") => {
                    options.contenders_were_chosen = true;
                    for name in parser.value()?.string()?.split(',') {
                        match name {
                            "all" => options.contenders.extend(Contender::all()),
                            name => options.contenders.push(Contender::named(name)?),
                        }
                    }
                }
                Long("rival") => rivals.push(Contender::rival(&parser.value()?.string()?)?),
                Short('r') | Long("rounds") => options.rounds = parser.value()?.parse()?,
                Long("idle") => options.settle = Settle::All,
                Long("no-idle") => options.settle = Settle::None,
                Long("no-build") => options.build = false,
                Long("save") => options.save = Some(parser.value()?.into()),
                Long("resume") => options.resume = true,
                Long("seconds") => options.seconds = parser.value()?.parse()?,
                Long("subject") => options.subject = parser.value()?.string()?,
                Long("chart") => options.chart = Some(parser.value()?.into()),
                Short('h') | Long("help") => {
                    print!("{HELP}");
                    std::process::exit(0);
                }
                _ => bail!("{}; try --help", argument.unexpected()),
            }
        }
        if !options.contenders_were_chosen {
            options.contenders = Contender::all();
        }
        options.contenders.extend(rivals);
        for (index, Contender { name, .. }) in options.contenders.iter().enumerate() {
            ensure!(
                options.contenders[..index].iter().all(|other| other.name != *name),
                "`{name}` is named twice"
            );
        }
        ensure!(options.save.is_some() || !options.resume, "--resume needs --save");
        Ok(options)
    }

    /// Whether any workload of the suite may be wanted. Real programs are slow to build, so a choice must
    /// name them by their group.
    pub fn wants_suite(&self, is_real: bool) -> bool {
        self.workloads.is_empty() || self.workloads.iter().any(|item| item.starts_with("real") == is_real)
    }

    pub fn wants_workload(&self, name: &str) -> bool {
        let matches = |item: &String| {
            item.starts_with("real") == name.starts_with("real/")
                && (item == "synthetic" || name.contains(item))
        };
        // Long runs take an hour under the slower peers.
        let was_named =
            !name.starts_with("long/") || self.workloads.iter().any(|item| item.starts_with("long/"));
        was_named && (self.workloads.is_empty() || self.workloads.iter().any(matches))
    }
}
