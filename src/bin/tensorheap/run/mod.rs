//! `tensorheap run`: becomes another program, with the heap as its `malloc`.

#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
mod launch;
#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
mod library;
#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
mod program;

use std::ffi::OsString;

use clap::Args;
use tensorheap::trace::Bytes;

#[derive(Args)]
pub struct Options {
    /// Make allocation fail beyond this, such as 8GiB, in each process
    #[arg(long, value_name = "SIZE")]
    limit: Option<Bytes>,
    /// End with the peak, live and cached bytes on standard error
    #[arg(long)]
    stats: bool,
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

#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
pub use launch::run;

#[cfg(not(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64")))]
pub fn run(_: &Options) -> Failure {
    "`tensorheap run` needs 64-bit Linux with glibc".to_owned().into()
}
