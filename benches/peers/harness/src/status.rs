//! What the kernel says of this process, read without calling the allocator under test.

use std::fs::File;
use std::io::Read;

/// A file of `Key: value` lines under `/proc/self`.
pub struct Status {
    text: [u8; 8192],
    len: usize,
}

impl Status {
    pub fn read() -> Self {
        Self::from_file("/proc/self/status")
    }

    pub fn read_mappings() -> Self {
        Self::from_file("/proc/self/smaps_rollup")
    }

    fn from_file(path: &str) -> Self {
        let mut text = [0; _];
        let len = File::open(path)
            .and_then(|mut file| file.read(&mut text))
            .unwrap_or_else(|error| panic!("{path}: {error}"));
        Self { text, len }
    }

    pub fn number(&self, key: &str) -> usize {
        let text = str::from_utf8(&self.text[..self.len]).unwrap_or_default();
        text.lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
            .unwrap_or_else(|| panic!("the kernel does not report {key}"))
    }

    pub fn bytes(&self, key: &str) -> usize {
        self.number(key) * crate::KIB
    }
}

/// The whole machine's huge pages that are partly unmapped, each counted in full. Linux 6.12 and later say.
pub fn partly_unmapped_bytes() -> usize {
    const COUNT: &str = "/sys/kernel/mm/transparent_hugepage/hugepages-2048kB/stats/nr_anon_partially_mapped";
    if std::path::Path::new(COUNT).exists() {
        Status::from_file(COUNT).number("") * 2 * crate::MIB
    } else {
        0
    }
}

/// Page faults so far, of all threads, those that have ended too.
pub fn page_faults() -> u64 {
    // SAFETY: `rusage` is integers, so zeroes are valid, and the call writes only to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    (usage.ru_minflt + usage.ru_majflt) as u64
}
