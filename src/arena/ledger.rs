//! The budget's protocol: a tree of counters, and the search for memory to take back.

use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{Condvar, Mutex, lock, wait};
// Only for ownership, and loom's has no `Weak`.
use std::sync::{Arc, Weak};

/// Something that holds memory charged to a budget, and can give it back under pressure.
///
/// The methods run on whichever thread is short of memory, with no lock of the budget's held. They may
/// free and allocate; an allocation made inside them fits or fails, and asks nobody. They must not wait
/// for a lock that is held around allocations: use `try_lock` for such a lock.
///
/// ```
/// use std::sync::{Arc, Mutex};
/// use tensorheap::arena::{Budget, Charge, Reclaim};
///
/// struct Spare(Mutex<Vec<Charge>>);
///
/// impl Reclaim for Spare {
///     fn name(&self) -> &str {
///         "spare"
///     }
///     fn held_bytes(&self) -> usize {
///         self.0.lock().unwrap().iter().map(Charge::bytes).sum()
///     }
///     fn reclaim(&self, _wanted_bytes: usize) -> usize {
///         let charge = self.0.lock().unwrap().pop();
///         charge.map_or(0, |charge| charge.bytes())
///     }
/// }
///
/// let budget = Budget::new(100);
/// let spare = Arc::new(Spare(Mutex::new(vec![budget.charge(80)?])));
/// budget.register(&spare);
/// let _needed = budget.charge(50)?;
/// assert_eq!(spare.held_bytes(), 0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait Reclaim: Send + Sync {
    /// What an out-of-memory error calls this holder.
    fn name(&self) -> &str;

    /// The bytes that it holds, whether or not it could give them back.
    fn held_bytes(&self) -> usize;

    /// What it would cost, for each byte, to restore what it would give up next, or `None` if it has
    /// nothing to give. The lowest is asked first, and of equals the first registered. The default, zero,
    /// suits memory whose content nobody needs.
    fn restore_cost(&self) -> Option<f64> {
        Some(0.0)
    }

    /// Gives up its cheapest memory, and returns how many bytes that released.
    ///
    /// It may release less than `wanted_bytes`: while it is still the cheapest, it is asked again. Once it
    /// releases nothing, it is left alone until all the others have too, and is then asked again a few
    /// times before the request is refused.
    fn reclaim(&self, wanted_bytes: usize) -> usize;
}

/// What all the ledgers of one tree share.
#[derive(Default)]
struct Tree {
    /// How many calls of [`Reclaim::reclaim`] are running. The lock also guards every write to the tree's
    /// counters, so that a charge appears at all its levels or at none.
    reclaiming: Mutex<usize>,
    reclaim_ended: Condvar,
}

/// One budget's counters.
///
/// `live` is the sum of the charges that reach this level, and `live <= peak <= limit`. Anyone may read the
/// counters; they are written under the tree's lock.
pub(crate) struct Ledger {
    tree: Arc<Tree>,
    parent: Option<Arc<Ledger>>,
    limit: usize,
    live: AtomicUsize,
    peak: AtomicUsize,
    /// All bytes ever released, wrapping: the evidence that a reclaimer made progress.
    released: AtomicUsize,
    /// Those registered here or below. Replaced, never changed, so that it is walked with no lock.
    reclaimers: Mutex<Arc<[Weak<dyn Reclaim>]>>,
}

/// The `levels` of a charge that counts in every ledger up to the root.
pub(crate) const ALL_LEVELS: usize = usize::MAX;

/// How many searches in a row must find nothing before a charge is refused. Holders are asked one after
/// another, so one search can miss memory that another thread is moving between them. More makes that less
/// likely still, and a refusal slower.
const FRUITLESS_SEARCHES: usize = 3;

impl Ledger {
    pub(crate) fn new(limit: usize, parent: Option<Arc<Self>>) -> Self {
        Self {
            tree: parent.as_ref().map_or_else(Arc::default, |parent| parent.tree.clone()),
            parent,
            limit,
            live: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            released: AtomicUsize::new(0),
            reclaimers: Mutex::new(Arc::default()),
        }
    }

    /// This ledger, then its ancestors.
    pub(crate) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |ledger| ledger.parent.as_deref())
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    pub(crate) fn live_and_peak(&self) -> (usize, usize) {
        let _tree = lock(&self.tree.reclaiming);
        (self.live(), self.peak.load(Relaxed))
    }

    pub(crate) fn reset_peak(&self) {
        let _tree = lock(&self.tree.reclaiming);
        self.peak.store(self.live(), Relaxed);
    }

    /// The first of `levels` ledgers that lacks room for `bytes`.
    pub(crate) fn lacking(&self, bytes: usize, levels: usize) -> Option<&Self> {
        self.chain().take(levels).find(|ledger| bytes > ledger.limit - ledger.live())
    }

    /// Counts `bytes` in the first `levels` ledgers of the chain, or returns the one that lacks room.
    pub(crate) fn charge(&self, bytes: usize, levels: usize) -> Result<(), &Self> {
        let _tree = lock(&self.tree.reclaiming);
        if let Some(full) = self.lacking(bytes, levels) {
            return Err(full);
        }
        for ledger in self.chain().take(levels) {
            let live = ledger.live() + bytes;
            ledger.live.store(live, Relaxed);
            ledger.peak.store(live.max(ledger.peak.load(Relaxed)), Relaxed);
        }
        Ok(())
    }

    pub(crate) fn release(&self, bytes: usize, levels: usize) {
        let _tree = lock(&self.tree.reclaiming);
        for ledger in self.chain().take(levels) {
            ledger.live.store(ledger.live() - bytes, Relaxed);
            ledger.released.store(ledger.released.load(Relaxed).wrapping_add(bytes), Relaxed);
        }
    }

    /// As [`Self::charge`], but takes memory back until it fits. Not to be called from inside a reclaimer.
    pub(crate) fn charge_reclaiming(&self, bytes: usize, levels: usize) -> Result<(), &Self> {
        if let Some(too_small) = self.chain().take(levels).find(|ledger| bytes > ledger.limit) {
            return Err(too_small);
        }
        // A reclaimer that does nothing for one level may still help another.
        let mut spent: Vec<(*const Self, *const ())> = Vec::new();
        let mut fruitless = 0;
        loop {
            let Err(full) = self.charge(bytes, levels) else { return Ok(()) };
            let key = |reclaimer: &Arc<dyn Reclaim>| (&raw const *full, Arc::as_ptr(reclaimer).cast());
            let cheapest = full
                .reclaimers()
                .filter(|reclaimer| !spent.contains(&key(reclaimer)))
                .filter_map(|reclaimer| Some((reclaimer.restore_cost()?, reclaimer)))
                .min_by(|a, b| a.0.total_cmp(&b.0));
            match cheapest {
                Some((_, reclaimer)) if full.ask(&*reclaimer, bytes) => fruitless = 0,
                Some((_, reclaimer)) => spent.push(key(&reclaimer)),
                None if self.tree.await_a_reclaim() => {}
                None if fruitless + 1 == FRUITLESS_SEARCHES => return self.charge(bytes, levels),
                None => {
                    fruitless += 1;
                    spent.clear();
                }
            }
        }
    }

    /// Asks `reclaimer` to make room for `bytes`. False if asking again would be futile.
    fn ask(&self, reclaimer: &dyn Reclaim, bytes: usize) -> bool {
        let released = self.released.load(Relaxed);
        let wanted = bytes.saturating_sub(self.limit - self.live());
        if wanted == 0 {
            return true;
        }
        let _running = Running::start(&self.tree);
        reclaimer.reclaim(wanted) > 0 && self.released.load(Relaxed) != released
    }

    /// What `reclaimer` frees makes room at every level above too.
    pub(crate) fn register(&self, reclaimer: &Weak<dyn Reclaim>) {
        for ledger in self.chain() {
            let mut list = lock(&ledger.reclaimers);
            let others = list.iter().filter(|other| other.strong_count() > 0 && !other.ptr_eq(reclaimer));
            *list = others.chain([reclaimer]).cloned().collect();
        }
    }

    pub(crate) fn reclaimers(&self) -> impl Iterator<Item = Arc<dyn Reclaim>> + use<> {
        let list = lock(&self.reclaimers).clone();
        (0..list.len()).filter_map(move |index| list[index].upgrade())
    }
}

impl Tree {
    /// Memory that another thread has taken from a reclaimer, and not yet dropped, is nobody's to give:
    /// refusing now would be wrong. Waits for such a thread, or returns false if there is none.
    fn await_a_reclaim(&self) -> bool {
        let reclaiming = lock(&self.reclaiming);
        let any = *reclaiming > 0;
        if any {
            drop(wait(&self.reclaim_ended, reclaiming));
        }
        any
    }
}

/// Counts one running reclaim, until it returns or unwinds.
struct Running<'a>(&'a Tree);

impl<'a> Running<'a> {
    fn start(tree: &'a Tree) -> Self {
        *lock(&tree.reclaiming) += 1;
        Self(tree)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        *lock(&self.0.reclaiming) -= 1;
        self.0.reclaim_ended.notify_all();
    }
}
