//! The open scopes of all threads, and the blocks that were allocated in them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hint::black_box;
use std::ptr::NonNull;

use super::Usage;
use crate::observer::{Observer, with_log};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;

/// How many are open. Whoever frees a scope's block got it from that scope's thread, and so sees it counted.
static OPEN: AtomicUsize = AtomicUsize::new(0);

static mut LOG: Mutex<Log> = Mutex::new(Log::EMPTY);

fn log() -> &'static Mutex<Log> {
    // SAFETY: only `in_child` writes it, when nothing is using it.
    unsafe { (&raw const LOG).as_ref().unwrap_unchecked() }
}

/// If another test held the lock at a `fork`, the child starts anew. The fork cannot wait for that test instead: other
/// handlers wait for threads that allocate.
#[cfg(all(unix, not(miri)))]
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn in_child() {
        if log().try_lock().is_err() {
            // SAFETY: this is the only thread, and it is in `fork`.
            unsafe { (&raw mut LOG).write(Mutex::new(Log::EMPTY)) };
        }
    }
    extern "C" fn watch_forks() {
        // SAFETY: it is safe to call at any time.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    watch_forks
};

thread_local! {
    /// This thread's innermost scope.
    static CURRENT: Cell<Option<Id>> = const { Cell::new(None) };
    /// Set while asking whether the global allocator reports to us, and cleared by its report.
    static IS_PROBING: Cell<bool> = const { Cell::new(false) };
}

/// It is never used again.
type Id = usize;

static NEXT: AtomicUsize = AtomicUsize::new(0);

struct Log {
    scopes: BTreeMap<Id, Tally>,
    /// By the complement of their addresses, which no leak checker takes for pointers.
    blocks: BTreeMap<usize, Block>,
}

struct Tally {
    outer: Option<Id>,
    usage: Usage,
    /// How many allocations are to pass before one fails.
    failing: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Block {
    /// The innermost open one that it was allocated in.
    scope: Id,
    bytes: usize,
}

impl Log {
    const EMPTY: Self = Self { scopes: BTreeMap::new(), blocks: BTreeMap::new() };

    /// Visits a scope and those around it.
    fn outwards(&mut self, from: Id, mut visit: impl FnMut(&mut Tally)) {
        let mut next = Some(from);
        while let Some(tally) = next.and_then(|id| self.scopes.get_mut(&id)) {
            visit(tally);
            next = tally.outer;
        }
    }

    fn add(&mut self, address: NonNull<u8>, block: Block) {
        if self.scopes.contains_key(&block.scope) {
            self.blocks.insert(!address.addr().get(), block);
        }
        self.outwards(block.scope, |Tally { usage, .. }| {
            usage.live_bytes += block.bytes;
            usage.live_blocks += 1;
            usage.peak_bytes = usage.peak_bytes.max(usage.live_bytes);
            usage.peak_blocks = usage.peak_blocks.max(usage.live_blocks);
        });
    }

    fn remove(&mut self, address: NonNull<u8>) -> Option<Block> {
        let block = self.blocks.remove(&!address.addr().get())?;
        self.outwards(block.scope, |Tally { usage, .. }| {
            usage.live_bytes -= block.bytes;
            usage.live_blocks -= 1;
        });
        Some(block)
    }

    /// Its blocks pass to the scope around it, which this returns.
    fn close(&mut self, id: Id) -> Option<Id> {
        let outer = self.scopes.remove(&id)?.outer;
        self.blocks.retain(|_, block| block.scope != id || outer.map(|outer| block.scope = outer).is_some());
        if self.scopes.is_empty() {
            // libFuzzer looks for a leak after every input that allocates more than it frees.
            *self = Self::EMPTY;
        }
        outer
    }
}

/// It is open until it is dropped, which its thread does in the reverse order of opening.
pub struct Scope(Id);

impl Scope {
    pub fn open(failing: Option<u64>) -> Self {
        OPEN.fetch_add(1, Relaxed);
        let id = NEXT.fetch_add(1, Relaxed);
        let tally = Tally { outer: CURRENT.replace(Some(id)), usage: Usage::default(), failing };
        with_log(log(), |log| log.scopes.insert(id, tally));
        Self(id)
    }

    pub fn usage(&self) -> Usage {
        let usage = with_log(log(), |log| Some(log.scopes.get(&self.0)?.usage));
        usage.flatten().expect("a scope cannot go on in a forked child")
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        CURRENT.set(with_log(log(), |log| log.close(self.0)).flatten());
        OPEN.fetch_sub(1, Relaxed);
    }
}

/// Whether the global allocator reports to us. No scope sees the allocation that tells.
pub fn is_metered() -> bool {
    OPEN.fetch_add(1, Relaxed);
    let current = CURRENT.take();
    black_box(&IS_PROBING).set(true);
    drop(black_box(Box::new(0u8)));
    CURRENT.set(current);
    OPEN.fetch_sub(1, Relaxed);
    !black_box(&IS_PROBING).take()
}

pub struct Scopes;

impl Scopes {
    #[inline]
    fn current() -> Option<Id> {
        (OPEN.load(Relaxed) > 0).then(|| CURRENT.get())?
    }
}

impl Observer for Scopes {
    type Freed = Option<Block>;

    #[inline]
    fn refuses(&self) -> bool {
        let Some(scope) = Self::current().filter(|_| !std::thread::panicking()) else { return false };
        let mut is_due = false;
        with_log(log(), |log| {
            log.outwards(scope, |tally| {
                tally.usage.has_failed |= tally.failing == Some(0);
                is_due |= tally.failing == Some(0);
                tally.failing = tally.failing.and_then(|left| left.checked_sub(1));
            });
        });
        is_due
    }

    #[inline]
    fn allocated(&self, address: NonNull<u8>, bytes: usize) {
        let Some(scope) = Self::current() else { return };
        with_log(log(), |log| {
            log.add(address, Block { scope, bytes });
            log.outwards(scope, |Tally { usage, .. }| {
                usage.total_bytes = usage.total_bytes.saturating_add(bytes as u64);
                usage.total_blocks += 1;
            });
        });
    }

    #[inline]
    fn freeing(&self, address: NonNull<u8>, _: usize) -> Option<Block> {
        if OPEN.load(Relaxed) == 0 {
            return None;
        }
        IS_PROBING.set(false);
        with_log(log(), |log| log.remove(address))?
    }

    fn kept(&self, address: NonNull<u8>, freed: Option<Block>) {
        if let Some(block) = freed {
            with_log(log(), |log| log.add(address, block));
        }
    }
}
