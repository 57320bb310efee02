//! The `tensorheap` command.

mod run;

use std::process::ExitCode;

use clap::Parser;
use tensorheap::command;

const EXAMPLES: &str = "Examples:
  tensorheap run -- python train.py
  tensorheap estimate --model openai-community/gpt2 --batch 8 --seq 512 --train --gpu 24GiB
  tensorheap estimate step.jsonl --budget 50% --plot step.svg
  tensorheap explain snapshot.pickle
  tensorheap replay run.csv --device simulated --capacity 80GB";

/// Run a program on the heap, see whether a model will fit, and find out why a GPU ran out of memory.
#[derive(Parser)]
#[command(name = "tensorheap", version, after_help = EXAMPLES)]
enum Command {
    /// Run a program with the heap as its malloc
    ///
    /// Its arguments, signals, streams and exit status are its own. The programs that it starts get the heap too.
    Run(run::Options),
    #[command(flatten)]
    Trace(command::Command),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(options) => {
            let failure = run::run(&options);
            command::fail(&failure.message, failure.status)
        }
        Command::Trace(command) => command.run(),
    }
}
