//! Mixed sizes, threads and forks for a given time. It fails unless memory and mappings level off.
//!
//! `cargo run --release -p heap-campaigns --bin soak -- SECONDS`

// The tests use more of these than this program does.
#![allow(dead_code)]

#[path = "../heap/block.rs"]
mod block;
#[cfg(target_os = "linux")]
#[path = "../heap/linux/process.rs"]
mod process;
#[path = "../heap/shelf.rs"]
mod shelf;

use std::process::ExitCode;

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).map(|text| text.parse::<u32>()).collect();
    match arguments[..] {
        #[cfg(target_os = "linux")]
        [Ok(seconds @ 1..)] => run::soak(std::time::Duration::from_secs(seconds.into())),
        _ => {
            eprintln!("usage, on Linux: soak SECONDS");
            ExitCode::from(2)
        }
    }
}

#[cfg(target_os = "linux")]
mod run;
