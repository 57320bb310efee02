//! Who runs the workloads: an allocator, how it is built, and its settings.

use anyhow::{Context, Result};
use std::path::PathBuf;

/// Times are given as ratios to this one's.
pub const BASELINE: &str = "mimalloc";
/// The same reads and writes with no allocator.
pub const LIMIT: &str = "limit";
/// The best peer of a workload is the fastest of these.
pub const DEFAULT_PEERS: [&str; 6] = ["glibc", BASELINE, "jemalloc", "snmalloc", "rusty_alloc", "tcmalloc"];

const GLIBC_TUNING: &str =
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736";

/// A name, the allocator linked in, and an environment variable.
type Known = (&'static str, &'static str, Option<(&'static str, &'static str)>);

const KNOWN: [Known; 10] = [
    ("tensorheap", "tensorheap", None),
    ("glibc", "glibc", None),
    (BASELINE, "mimalloc", None),
    ("jemalloc", "jemalloc", None),
    ("snmalloc", "snmalloc", None),
    ("rusty_alloc", "rusty_alloc", None),
    ("tcmalloc", "glibc", Some(("LD_PRELOAD", "libtcmalloc_minimal.so.4"))),
    ("mimalloc-tuned", "mimalloc", Some(("MIMALLOC_PURGE_DELAY", "0"))),
    ("glibc-tuned", "glibc", Some(("GLIBC_TUNABLES", GLIBC_TUNING))),
    (LIMIT, "glibc", None),
];

pub enum Binary {
    Built { allocator: &'static str, profile: &'static str },
    Given(PathBuf),
}

pub struct Contender {
    pub name: String,
    pub binary: Binary,
    pub environment: Vec<(String, String)>,
}

impl Contender {
    pub fn all() -> Vec<Self> {
        KNOWN.iter().map(|known| Self::new(known.0, known, "release")).collect()
    }

    pub fn named(name: &str) -> Result<Self> {
        let (base, profile) = name.strip_suffix("+lto").map_or((name, "release"), |base| (base, "lto"));
        let known = KNOWN.iter().find(|known| known.0 == base && (base != LIMIT || base == name));
        Ok(Self::new(
            name,
            known.with_context(|| format!("there is no allocator `{name}`; try --help"))?,
            profile,
        ))
    }

    /// From `LABEL=[VARIABLE=VALUE ...] ALLOCATOR|PATH`.
    pub fn rival(text: &str) -> Result<Self> {
        let malformed = || format!("`{text}` is not LABEL=[VARIABLE=VALUE ...] ALLOCATOR|PATH");
        let (name, command) = text.split_once('=').with_context(malformed)?;
        let mut words = command.split_whitespace();
        let (binary, mut environment) = match words.next_back().with_context(malformed)? {
            path if path.contains('/') => (Binary::Given(path.into()), Vec::new()),
            allocator => Self::named(allocator).map(|base| (base.binary, base.environment))?,
        };
        for word in words {
            let (variable, value) = word.split_once('=').with_context(malformed)?;
            environment.push((variable.to_owned(), value.to_owned()));
        }
        Ok(Self { name: name.to_owned(), binary, environment })
    }

    fn new(name: &str, &(_, allocator, variable): &Known, profile: &'static str) -> Self {
        let environment = Vec::from_iter(variable.map(|(variable, value)| (variable.into(), value.into())));
        Self { name: name.to_owned(), binary: Binary::Built { allocator, profile }, environment }
    }
}

/// A known allocator's place in tables and charts.
pub fn rank(name: &str) -> Option<usize> {
    KNOWN.iter().position(|known| known.0 == name)
}
