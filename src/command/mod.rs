//! The trace commands of `tensorheap`: their arguments and their reports. It is no part of the API.
//!
//! It is in the library so that nothing has to be public for its sake.

#![allow(missing_docs, missing_debug_implementations)]

mod child;
mod estimate;
mod explain;
mod files;
mod host;
mod machine;
mod model;
mod process;
mod report;
mod simulated;
mod verdict;

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, Subcommand, ValueEnum};
use files::{Output, Source};
pub use verdict::capacity;

use crate::trace::{AllocTrace, Bytes, Plain, snapshot};
use crate::{Error, Result};

#[derive(Subcommand)]
pub enum Command {
    /// Say whether a model or a recorded step (JSON Lines) will fit, and where its memory goes
    Estimate(Box<estimate::Options>),
    /// Say who held the memory in a PyTorch memory snapshot, what grew, and why it ran out
    ///
    /// It reads what torch.cuda.memory._dump_snapshot wrote, gzipped or not. Nothing in the file is run.
    Explain(explain::Options),
    /// Replay an allocation trace (CSV) or a snapshot in host memory, or on a simulated GPU
    ///
    /// On the host every byte is written, and tensorheap and the system allocator each get a process of
    /// their own. The simulated device only keeps books, so an 80 GB job replays on a laptop.
    Replay(Replay),
    #[command(hide = true)]
    ReplayChild(child::Options),
}

impl Command {
    pub fn run(&self) -> ExitCode {
        let mut out = BufWriter::new(Output::new());
        let result = match self {
            Self::Estimate(options) => estimate::run(options, &mut out),
            Self::Explain(options) => explain::run(options, &mut out),
            Self::Replay(replay) => replay.run(&mut out),
            Self::ReplayChild(options) => child::serve(options, &mut out),
        };
        result
            .and(out.flush().map_err(Error::from))
            .map_or_else(|error| fail(&error.to_string(), 1), |()| ExitCode::SUCCESS)
    }
}

pub fn fail(message: &str, status: u8) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {}", Plain(message));
    status.into()
}

/// Ends as clap does for arguments that do not go together.
fn conflict(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}

/// What all the commands take.
#[derive(Args)]
struct Common {
    /// The file; `-` or nothing reads standard input
    #[arg(value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print one JSON object instead of the report
    #[arg(long)]
    json: bool,
    /// Draw memory over time into this SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = PathBufValueParser::new().try_map(files::plot_path))]
    plot: Option<PathBuf>,
}

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    common: Common,
    /// Where the memory is
    #[arg(long, value_enum, ignore_case = true, default_value_t = Device::Host)]
    device: Device,
    /// The GPU of a snapshot to replay [default: one that ran out of memory, else the fullest]
    #[arg(long, value_name = "N")]
    cuda: Option<usize>,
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
            conflict("--capacity and --repeat need --device simulated");
        }
        let source = Source::new(&self.common)?;
        let trace = source.read(|reader| self.read(BufReader::new(reader)))?;
        match self.device {
            Device::Host => host::run(self, &source, &trace, out),
            Device::Simulated => simulated::run(self, &source, &trace, out),
        }
    }

    fn read(&self, mut file: impl BufRead) -> Result<AllocTrace> {
        // Text starts as neither a pickle nor a gzip file does.
        if self.cuda.is_none() && !matches!(file.fill_buf()?, [0x80 | 0x1f, ..]) {
            return AllocTrace::read(file);
        }
        let mut devices = explain::chosen(snapshot::read(file)?, self.cuda)?;
        let worst = devices.swap_remove(explain::worst(&devices)?);
        if !devices.is_empty() {
            report::warn(&format!(
                "replaying device {} of this snapshot; --cuda chooses another",
                worst.index
            ));
        }
        Ok(worst.allocations)
    }
}
