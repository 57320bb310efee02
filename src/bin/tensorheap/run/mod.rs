//! `tensorheap run`: becomes another program, with the heap as its `malloc`.

#[cfg(all(native, target_env = "gnu"))]
mod launch;
#[cfg(all(native, target_env = "gnu"))]
mod library;
#[cfg(all(native, target_env = "gnu"))]
mod profile;
#[cfg(all(native, target_env = "gnu"))]
mod program;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use tensorheap::trace::Bytes;

#[derive(Args)]
pub struct Options {
    /// Make allocation fail beyond this, such as 8GiB, in each process
    #[arg(long, value_name = "SIZE", value_parser = tensorheap::command::capacity)]
    limit: Option<Bytes>,
    /// End with the first process's peak, live and cached bytes of malloc, on standard error
    #[arg(long)]
    stats: bool,
    /// Write who held the memory at the peak and at the end: a flame graph if FILE ends in .svg, and pprof otherwise
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Why the program was not started, with the exit status that `env` would give.
pub struct Failure {
    pub message: String,
    pub status: u8,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { message, status: 125 }
    }
}

#[cfg(all(native, target_env = "gnu"))]
pub use launch::run;

#[cfg(not(all(native, target_env = "gnu")))]
pub fn run(_: &Options) -> Failure {
    "`tensorheap run` needs 64-bit Linux with glibc".to_owned().into()
}
