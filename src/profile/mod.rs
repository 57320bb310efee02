//! Turning the heap's samples into a file that people can read. It is not part of the API.

mod flame;
mod names;
mod pprof;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::heap::sampler::{self, Book};
use names::Call;

/// The two times that a profile is about, in the order in which everything here has them.
const MOMENTS: [&str; 2] = ["at the peak", "at the end"];

#[derive(Clone, Copy, Default)]
struct Held {
    bytes: u64,
    blocks: f64,
}

/// What each stack of calls held. Its innermost call is first.
struct Profile {
    stacks: BTreeMap<Vec<Call>, [Held; 2]>,
    interval: usize,
}

impl Profile {
    fn new(book: &Book) -> Self {
        let mut by_frames = BTreeMap::<_, [Held; 2]>::new();
        for (sample, is_live) in book.samples() {
            let held =
                Held { bytes: sample.weight as u64, blocks: sample.weight as f64 / sample.bytes as f64 };
            add(
                by_frames.entry(sample.stack()).or_default(),
                is_live.map(|is| if is { held } else { Held::default() }),
            );
        }
        let (mut names, mut stacks) = (names::Names::new(book), BTreeMap::new());
        for (frames, held) in by_frames {
            add(stacks.entry(names.of_stack(frames)).or_default(), held);
        }
        Self { stacks, interval: book.interval() }
    }

    /// Such as "1.5 MiB at the peak".
    fn total(&self, moment: usize) -> String {
        let bytes: f64 = self.stacks.values().map(|held| held[moment].bytes as f64).sum();
        format!("{:.1} MiB {}", bytes / f64::from(1 << 20), MOMENTS[moment])
    }
}

fn add(sums: &mut [Held; 2], more: [Held; 2]) {
    for (sum, more) in sums.iter_mut().zip(more) {
        *sum = Held { bytes: sum.bytes.saturating_add(more.bytes), blocks: sum.blocks + more.blocks };
    }
}

/// Writes the file, and says on standard error how that went.
fn report(book: &Book, path: &Path) -> bool {
    let profile = Profile::new(book);
    let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    let written = File::create(path).map(BufWriter::new).and_then(|mut out| {
        if is_svg { flame::write(&profile, &mut out) } else { pprof::write(&profile, &mut out) }?;
        out.flush()
    });
    _ = match &written {
        Ok(()) => {
            writeln!(io::stderr(), "tensorheap: {path:?} shows {} and {}", profile.total(0), profile.total(1))
        }
        Err(error) => writeln!(io::stderr(), "tensorheap: cannot write {path:?}: {error}"),
    };
    written.is_ok()
}

/// For `tensorheap run --profile`: writes what a process has sampled into `samples`, and says whether it could.
///
/// # Safety
///
/// Nobody changes `samples` meanwhile.
pub unsafe fn report_from(samples: &File, path: &Path) -> bool {
    // SAFETY: the caller's contract.
    match unsafe { memmap2::Mmap::map(samples) } {
        // SAFETY: any bytes are a book, and these start on a page.
        Ok(bytes) if bytes.len() == size_of::<Book>() => report(unsafe { &*bytes.as_ptr().cast() }, path),
        _ => {
            _ = writeln!(io::stderr(), "tensorheap: no profile: the program took no samples");
            false
        }
    }
}

/// From `TENSORHEAP_PROFILE`.
static PATH: OnceLock<PathBuf> = OnceLock::new();

/// Straight after the heap's own, and before any of the program's.
#[used]
#[unsafe(link_section = ".init_array.00102")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        // SAFETY: no preconditions.
        let is_setuid = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        if let Some(path) = std::env::var_os("TENSORHEAP_PROFILE").filter(|_| !is_setuid)
            && let Ok(path) = std::path::absolute(path)
        {
            _ = PATH.set(path);
            sampler::start_in_memory();
        }
    }
    on_load
};

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = {
    extern "C" fn on_exit() {
        // A process that never used the heap, such as a child that inherited the variable, leaves the file alone.
        if let Some((path, book)) = PATH.get().zip(sampler::finish())
            && book.samples().next().is_some()
        {
            report(book, path);
        }
    }
    on_exit
};
