//! A byte budget, and the charges made against it.

use super::inquiry::with_set;
use super::ledger::{ALL_LEVELS, Ledger, Reclaim};
use crate::{Error, OutOfMemory, Result};
use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::{fmt, ptr};

thread_local! {
    /// Whether this thread is inside a reclaimer, where asking for more could recurse or deadlock.
    static RECLAIMING: Cell<bool> = const { Cell::new(false) };
}

/// A hard limit on bytes, exact under threads. Clones are handles to the same budget.
///
/// Before it refuses a charge, it asks those who [registered](Self::register) to give memory back.
/// [`Budgeted`](super::Budgeted) puts an allocator under it.
///
/// ```
/// use tensorheap::arena::Budget;
///
/// let budget = Budget::new(100);
/// let charge = budget.charge(60)?;
/// assert!(budget.charge(60).is_err());
/// drop(charge);
/// assert!(budget.charge(60).is_ok());
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
pub struct Budget(Arc<Ledger>);

/// A budget's figures, those of the budgets nested in it included.
///
/// ```
/// let budget = tensorheap::arena::Budget::new(100);
/// drop(budget.charge(70));
/// let stats = budget.stats();
/// assert_eq!((stats.live_bytes, stats.peak_bytes, stats.limit_bytes), (0, 70, 100));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetStats {
    /// Charged now.
    pub live_bytes: usize,
    /// The most that was ever charged at once.
    pub peak_bytes: usize,
    /// The most that may be.
    pub limit_bytes: usize,
}

impl Budget {
    /// A budget of `limit_bytes`.
    ///
    /// ```
    /// assert_eq!(tensorheap::arena::Budget::new(1 << 30).limit_bytes(), 1 << 30);
    /// ```
    pub fn new(limit_bytes: usize) -> Self {
        Self(Arc::new(Ledger::new(limit_bytes, None)))
    }

    /// A budget that only counts.
    ///
    /// ```
    /// assert!(tensorheap::arena::Budget::unlimited().charge(usize::MAX).is_ok());
    /// ```
    pub fn unlimited() -> Self {
        Self::new(usize::MAX)
    }

    /// A budget inside this one: its charges count in both, and must fit both.
    ///
    /// ```
    /// let whole = tensorheap::arena::Budget::new(100);
    /// let (cache, pool) = (whole.child(80), whole.child(80));
    /// let _held = cache.charge(70)?;
    /// assert!(pool.charge(70).is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[must_use]
    pub fn child(&self, limit_bytes: usize) -> Self {
        Self(Arc::new(Ledger::new(limit_bytes, Some(self.0.clone()))))
    }

    /// Counts `bytes` until the charge is dropped.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], with the figures and holders of the budget that lacks room. A request above a
    /// whole limit fails before anything is reclaimed.
    ///
    /// ```
    /// let error = tensorheap::arena::Budget::new(10).charge(11).unwrap_err();
    /// assert_eq!(error.to_string(), "out of memory: 11 bytes requested, 0 live, 10 allowed");
    /// ```
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        self.charge_levels(bytes, ALL_LEVELS)
    }

    /// As [`Self::charge`], but takes only room that is free: nobody is asked to give any back.
    ///
    /// ```
    /// let budget = tensorheap::arena::Budget::new(10);
    /// let held = budget.charge_if_free(6);
    /// assert!(held.is_some() && budget.charge_if_free(6).is_none());
    /// ```
    #[must_use = "dropping a charge releases it"]
    pub fn charge_if_free(&self, bytes: usize) -> Option<Charge> {
        self.charge_levels_if_free(bytes, ALL_LEVELS)
    }

    /// Has `reclaimer` asked for memory when this budget, or one around it, is short. It is held weakly:
    /// dropping it ends the registration.
    ///
    /// ```
    /// # use tensorheap::arena::{Budget, Reclaim};
    /// struct Weights;
    /// impl Reclaim for Weights {
    ///     fn name(&self) -> &str { "weights" }
    ///     fn held_bytes(&self) -> usize { 8 }
    ///     fn reclaim(&self, _: usize) -> usize { 0 }
    /// }
    /// let (budget, weights) = (Budget::new(10), std::sync::Arc::new(Weights));
    /// budget.register(&weights);
    /// let _held = budget.charge(8)?;
    /// assert!(budget.charge(8).unwrap_err().to_string().ends_with("weights holds 8"));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn register<R: Reclaim + 'static>(&self, reclaimer: &Arc<R>) {
        let weak: Weak<R> = Arc::downgrade(reclaimer);
        self.0.register(&(weak as Weak<dyn Reclaim>));
    }

    /// This budget's own limit.
    ///
    /// ```
    /// assert_eq!(tensorheap::arena::Budget::new(10).child(4).limit_bytes(), 4);
    /// ```
    pub fn limit_bytes(&self) -> usize {
        self.0.limit()
    }

    /// The largest charge that would fit now with nothing reclaimed, here and in the budgets around.
    ///
    /// ```
    /// let whole = tensorheap::arena::Budget::new(10);
    /// let _held = whole.charge(7);
    /// assert_eq!(whole.child(5).free_bytes(), 3);
    /// ```
    pub fn free_bytes(&self) -> usize {
        self.0.chain().map(|ledger| ledger.limit() - ledger.live()).fold(usize::MAX, usize::min)
    }

    /// The figures now.
    ///
    /// ```
    /// let budget = tensorheap::arena::Budget::new(10);
    /// let _held = budget.charge(7);
    /// assert_eq!(budget.stats().live_bytes, 7);
    /// ```
    pub fn stats(&self) -> BudgetStats {
        let (live_bytes, peak_bytes) = self.0.live_and_peak();
        BudgetStats { live_bytes, peak_bytes, limit_bytes: self.0.limit() }
    }

    /// Starts the peak again from what is live.
    ///
    /// ```
    /// let budget = tensorheap::arena::Budget::new(10);
    /// drop(budget.charge(7));
    /// budget.reset_peak();
    /// assert_eq!(budget.stats().peak_bytes, 0);
    /// ```
    pub fn reset_peak(&self) {
        self.0.reset_peak();
    }

    /// Counts `bytes` with no guard, or returns the ledger that lacks room.
    pub(super) fn acquire(&self, bytes: usize, levels: usize) -> Result<(), &Ledger> {
        match self.0.charge(bytes, levels) {
            Err(_) if !RECLAIMING.get() => {
                with_set(&RECLAIMING, true, || self.0.charge_reclaiming(bytes, levels))
            }
            outcome => outcome,
        }
    }

    /// Whether `bytes` would not fit even if everything were given back.
    pub(super) fn is_too_small_for(&self, bytes: usize) -> bool {
        self.0.chain().any(|ledger| bytes > ledger.limit())
    }

    pub(super) fn release(&self, bytes: usize, levels: usize) {
        self.0.release(bytes, levels);
    }

    /// Charges only the innermost `levels` budgets: those further out count these bytes already.
    pub(crate) fn charge_levels(&self, bytes: usize, levels: usize) -> Result<Charge> {
        self.acquire(bytes, levels).map_err(|full| refusal(full, bytes))?;
        Ok(Charge { budget: self.clone(), bytes, levels })
    }

    pub(crate) fn charge_levels_if_free(&self, bytes: usize, levels: usize) -> Option<Charge> {
        self.0.charge(bytes, levels).ok()?;
        Some(Charge { budget: self.clone(), bytes, levels })
    }
}

#[cfg_attr(not(feature = "tensor"), allow(dead_code))]
impl Budget {
    /// How many budgets, from this one outwards, do not count what is charged to `other`.
    pub(crate) fn levels_apart_from(&self, other: &Self) -> usize {
        self.0.chain().take_while(|&ours| !other.0.chain().any(|theirs| ptr::eq(ours, theirs))).count()
    }

    /// Whether this thread is inside a reclaimer, which threads that are short of memory may be waiting for.
    #[cfg_attr(not(feature = "policy"), allow(dead_code))]
    pub(crate) fn is_reclaiming() -> bool {
        RECLAIMING.get()
    }

    /// Ends a charge that was [kept](Charge::keep).
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) fn refund(&self, bytes: usize) {
        self.release(bytes, ALL_LEVELS);
    }

    /// The error that a charge of `bytes` would get now, if it lacks room.
    pub(crate) fn shortage(&self, bytes: usize) -> Option<Error> {
        self.0.lacking(bytes, ALL_LEVELS).map(|full| refusal(full, bytes))
    }
}

#[cold]
fn refusal(full: &Ledger, requested: usize) -> Error {
    let mut holders = Vec::new();
    // A reclaimer whose own allocation failed may be holding the lock that `held_bytes` takes.
    if !RECLAIMING.get() {
        let describe = |holder: Arc<dyn Reclaim>| (holder.name().to_owned(), holder.held_bytes());
        holders = with_set(&RECLAIMING, true, || full.reclaimers().map(describe).collect());
    }
    let rest = holders.iter().fold(full.live(), |rest, (_, bytes)| rest.saturating_sub(*bytes));
    if rest > 0 && !holders.is_empty() {
        holders.push(("the rest of the program".to_owned(), rest));
    }
    let (live, limit) = (Some(full.live()), Some(full.limit()));
    OutOfMemory { requested, live, limit, holders, ..OutOfMemory::default() }.into()
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Budget").field(&self.stats()).finish()
    }
}

/// Bytes counted against a [`Budget`] until this is dropped.
///
/// ```
/// let budget = tensorheap::arena::Budget::new(10);
/// let charge = budget.charge(10)?;
/// assert_eq!(budget.free_bytes(), 0);
/// drop(charge);
/// assert_eq!(budget.free_bytes(), 10);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a charge releases it"]
pub struct Charge {
    budget: Budget,
    bytes: usize,
    levels: usize,
}

impl Charge {
    /// How much is charged.
    ///
    /// ```
    /// assert_eq!(tensorheap::arena::Budget::new(10).charge(3).unwrap().bytes(), 3);
    /// ```
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The budget that was charged.
    ///
    /// ```
    /// assert_eq!(tensorheap::arena::Budget::new(10).charge(3).unwrap().budget().free_bytes(), 7);
    /// ```
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Leaves the bytes counted, until [`Budget::refund`].
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) fn keep(mut self) {
        self.bytes = 0;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.release(self.bytes, self.levels);
    }
}
