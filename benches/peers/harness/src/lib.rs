//! Measures one workload from inside its process, and prints what it found as JSON.

mod census;
mod kernel;
mod pages;
mod status;

pub use census::Census;
pub use kernel::{forbid_moving_pages, lock_all_pages};
pub use pages::WarmPages;

use serde::{Deserialize, Serialize};
use status::{Status, page_faults, partly_unmapped_bytes};
use std::hint::black_box;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// Bytes in a kibibyte.
pub const KIB: usize = 1 << 10;
/// Bytes in a mebibyte.
pub const MIB: usize = 1 << 20;
/// Bytes in a gibibyte.
pub const GIB: usize = 1 << 30;

/// How long an allocator has to give memory back.
pub const SETTLING_TIME: Duration = Duration::from_secs(2);

/// The allocator's own way to give memory back now, if that is not glibc's `malloc_trim`.
pub static TRIM: OnceLock<fn()> = OnceLock::new();

/// Does the work, frees what it allocated, and returns a checksum of what it computed.
pub type Body = fn(&mut Meter) -> u64;

/// Something to measure.
pub struct Workload {
    name: &'static str,
    body: Body,
    limit: Option<Body>,
}

impl Workload {
    /// A workload whose name has the form `group/name`.
    pub const fn new(name: &'static str, body: Body) -> Self {
        Self { name, body, limit: None }
    }

    /// Adds a body that does the same reads and writes on [`WarmPages`], with no allocator.
    pub const fn with_limit(self, limit: Body) -> Self {
        Self { limit: Some(limit), ..self }
    }
}

/// What one process found.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Report {
    /// Wall time of the timed part.
    pub seconds: f64,
    /// Page faults of all threads in the timed part.
    pub faults: u64,
    /// Equal under every allocator.
    pub checksum: u64,
    /// The most that the process had resident.
    pub peak_resident_bytes: usize,
    /// Resident on huge pages as the workload ended.
    pub huge_bytes: usize,
    /// Threads as the workload ended.
    pub threads: usize,
    /// The most that was allocated at once, if the workload or the [`Census`] counted it.
    pub peak_live_bytes: Option<usize>,
    /// Held at the point that the workload calls its steady state.
    pub steady_resident_bytes: Option<usize>,
    /// Times of single calls, if the workload took them.
    pub tail: Option<Tail>,
}

/// The slowest calls into the allocator.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Tail {
    /// The 99th percentile, in nanoseconds.
    pub p99_ns: u64,
    /// The 99.9th percentile, in nanoseconds.
    pub p999_ns: u64,
    /// The slowest call, in nanoseconds.
    pub worst_ns: u64,
}

/// A workload's instruments.
pub struct Meter {
    report: Report,
    partly_unmapped_at_start: usize,
}

impl Meter {
    /// Runs `part`, adding its time and its page faults to the report.
    pub fn time<T>(&mut self, part: impl FnOnce() -> T) -> T {
        let faults = page_faults();
        let start = Instant::now();
        let result = black_box(part());
        self.report.seconds += start.elapsed().as_secs_f64();
        self.report.faults += page_faults() - faults;
        result
    }

    /// For a workload whose peak depends on how its threads are scheduled, and that counts it itself.
    pub fn set_peak_live_bytes(&mut self, bytes: usize) {
        self.report.peak_live_bytes = Some(bytes);
    }

    /// Records what is held now: what is resident, and the huge pages that were given back only in part, which
    /// the kernel cannot use yet.
    pub fn mark_steady_state(&mut self) {
        let unusable = partly_unmapped_bytes().saturating_sub(self.partly_unmapped_at_start);
        self.report.steady_resident_bytes = Some(Status::read().bytes("VmRSS:") + unusable);
    }

    /// Asks the allocator to give memory back, and records what is held then.
    pub fn mark_trimmed(&mut self) {
        // SAFETY: no preconditions.
        TRIM.get().map_or_else(|| _ = unsafe { libc::malloc_trim(0) }, |trim| trim());
        self.mark_steady_state();
    }

    /// Makes no call for a few seconds, and records what is held then.
    pub fn mark_idle(&mut self) {
        std::thread::sleep(SETTLING_TIME * 3 / 2);
        self.mark_steady_state();
    }

    /// Records the slowest calls.
    pub fn set_tail(&mut self, tail: Tail) {
        self.report.tail = Some(tail);
    }

    fn finish(self, checksum: u64) -> Report {
        let status = Status::read();
        Report {
            checksum,
            peak_resident_bytes: status.bytes("VmHWM:"),
            huge_bytes: Status::read_mappings().bytes("AnonHugePages:"),
            threads: status.number("Threads:"),
            peak_live_bytes: self.report.peak_live_bytes.or(Census::peak_bytes()),
            ..self.report
        }
    }
}

/// Adds `value` to a checksum that depends on order.
#[inline]
pub fn mix(checksum: u64, value: u64) -> u64 {
    (checksum.rotate_left(5) ^ value).wrapping_mul(0x517c_c1b7_2722_0a95)
}

/// Runs the workload that the command line names, or lists them all.
pub fn main(workloads: &[Workload]) -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((name, options)) = arguments.split_first() else {
        for workload in workloads {
            println!("{}{}", workload.name, if workload.limit.is_some() { " [--limit]" } else { "" });
        }
        return ExitCode::SUCCESS;
    };
    let Some(workload) = workloads.iter().find(|workload| workload.name == name) else {
        eprintln!("there is no workload `{name}`; run with no arguments for the list");
        return ExitCode::FAILURE;
    };
    let options: Vec<&str> = options.iter().map(String::as_str).collect();
    let (body, settle): (Body, Option<fn()>) = match (&options[..], workload.limit) {
        ([], _) => (workload.body, None),
        (["--limit"], Some(limit)) => (limit, None),
        (["--then-idle"], _) => (workload.body, Some(|| std::thread::sleep(SETTLING_TIME))),
        (["--then-busy"], _) => (workload.body, Some(allocate_lightly)),
        _ => {
            eprintln!("a workload takes one of --then-idle, --then-busy and, if it has a limit, --limit");
            return ExitCode::FAILURE;
        }
    };

    let mut meter = Meter { report: Report::default(), partly_unmapped_at_start: partly_unmapped_bytes() };
    let checksum = body(&mut meter);
    println!("{}", serde_json::to_string(&meter.finish(checksum)).expect("a report is plain data"));
    if let Some(settle) = settle {
        settle();
        println!("{}", Status::read().bytes("VmRSS:"));
    }
    ExitCode::SUCCESS
}

/// A program that goes on after its work: 100 blocks of up to 4 KiB every millisecond.
fn allocate_lightly() {
    let start = Instant::now();
    while start.elapsed() < SETTLING_TIME {
        black_box((1..=100).map(|step| vec![1u8; step * 40]).collect::<Vec<_>>());
        std::thread::sleep(Duration::from_millis(1));
    }
}
