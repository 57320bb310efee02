//! The `tensorheap` command: a thin shell over [`tensorheap::trace`].

mod child;
mod estimate;
mod files;
mod host;
mod machine;
mod process;
mod report;
mod run;
mod simulated;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, ValueEnum};
use tensorheap::trace::{AllocTrace, Bytes, Plain};
use tensorheap::{Error, Result};

use files::{Output, Source};

const EXAMPLES: &str = "Examples:
  tensorheap run -- python train.py
  tensorheap replay run.csv
  tensorheap replay run.csv --device simulated --capacity 80GB
  tensorheap estimate step.jsonl --budget 50% --plot step.svg";

/// Run a program on the heap, replay allocation traces, and estimate the memory of a step before running it.
#[derive(Parser)]
#[command(name = "tensorheap", version, after_help = EXAMPLES)]
enum Command {
    /// Run a program with the heap as its malloc
    ///
    /// Its arguments, signals, streams and exit status are its own. The programs that it starts get the heap too.
    Run(run::Options),
    /// Replay an allocation trace (CSV) in host memory, or on a simulated GPU
    ///
    /// On the host every byte is written, and tensorheap and the system allocator each get a process of
    /// their own. The simulated device only keeps books, so an 80 GB job replays on a laptop.
    Replay(Replay),
    /// Estimate the memory that an operator trace (JSON Lines) needs, and see where it goes
    Estimate(estimate::Options),
    #[command(hide = true)]
    ReplayChild(child::Options),
}

/// What both commands take.
#[derive(Args)]
struct Common {
    /// The trace; `-` or nothing reads standard input
    trace: Option<PathBuf>,
    /// Print one JSON object instead of the report
    #[arg(long)]
    json: bool,
    /// Draw memory over time into this SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = PathBufValueParser::new().try_map(files::plot_path))]
    plot: Option<PathBuf>,
}

#[derive(Args)]
struct Replay {
    #[command(flatten)]
    common: Common,
    /// Where the memory is
    #[arg(long, value_enum, ignore_case = true, default_value_t = Device::Host)]
    device: Device,
    /// Leave out the comparison with the system allocator
    #[arg(long, help_heading = "On the host")]
    no_system: bool,
    /// The device's memory, such as 24GiB or 80GB [default: 4TiB]
    #[arg(long, value_name = "BYTES", help_heading = "With --device simulated")]
    capacity: Option<Bytes>,
    /// Run the last step this many more times
    #[arg(long, value_name = "N", help_heading = "With --device simulated")]
    repeat: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    /// Real memory, through `TensorHeap`
    #[value(alias = "cpu")]
    Host,
    /// The device caching allocator, over a driver that only keeps books
    Simulated,
}

impl Replay {
    fn run(&self, out: &mut dyn Write) -> Result<()> {
        if self.device == Device::Host && (self.capacity.is_some() || self.repeat.is_some()) {
            let conflict = "--capacity and --repeat need --device simulated";
            Command::command().error(ErrorKind::ArgumentConflict, conflict).exit();
        }
        let source = Source::new(&self.common)?;
        let trace = source.read(|reader| AllocTrace::read(reader))?;
        match self.device {
            Device::Host => host::run(self, &source, &trace, out),
            Device::Simulated => simulated::run(self, &source, &trace, out),
        }
    }
}

fn main() -> ExitCode {
    let mut out = BufWriter::new(Output::new());
    let result = match Command::parse() {
        Command::Run(options) => {
            let failure = run::run(&options);
            return fail(&failure.message, failure.status);
        }
        Command::Replay(replay) => replay.run(&mut out),
        Command::Estimate(options) => estimate::run(&options, &mut out),
        Command::ReplayChild(options) => child::serve(&options, &mut out),
    };
    result
        .and(out.flush().map_err(Error::from))
        .map_or_else(|error| fail(&error.to_string(), 1), |()| ExitCode::SUCCESS)
}

fn fail(message: &str, status: u8) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {}", Plain(message));
    status.into()
}
