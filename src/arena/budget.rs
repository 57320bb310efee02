//! A tree of byte counters, and the charges made against it.

use std::fmt;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::claim::Claim;
use super::{Holder, Reclaim};
use crate::Result;
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{Flight, Lock};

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

/// `live` is the sum of the charges, accounts and `Budgeted` blocks that reach this ledger, and `live <= peak <= limit`.
/// Anyone may read the counters. They are written under the tree's lock, so a charge appears at all its levels or at none.
struct Ledger {
    tree: Arc<Lock<Tree>>,
    parent: Option<Budget>,
    limit: usize,
    live: AtomicUsize,
    peak: AtomicUsize,
    /// Those registered here or below.
    holders: Lock<Vec<Weak<dyn Holder>>>,
}

/// What all the budgets under one root share.
#[derive(Default)]
pub(super) struct Tree {
    pub(super) claim: Option<Claim>,
    /// Memory on its way into or out of a holder.
    pub(super) transits: Vec<Flight>,
}

/// What a request does to one budget.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    pub(crate) added: usize,
    /// Given up in exchange.
    pub(crate) freed: usize,
}

impl From<usize> for Change {
    fn from(added: usize) -> Self {
        Self { added, freed: 0 }
    }
}

/// The budgets that lack room, innermost first, and how much each lacks: `usize::MAX` if it is too small altogether.
pub(crate) type Shortage<'a> = SmallVec<[(&'a Budget, usize); 2]>;

/// A budget's figures, those of the budgets nested in it included.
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
    pub fn new(limit_bytes: usize) -> Self {
        Self::under(None, limit_bytes)
    }

    /// A budget that only counts.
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
        Self::under(Some(self.clone()), limit_bytes)
    }

    fn under(parent: Option<Self>, limit: usize) -> Self {
        let tree = parent.as_ref().map_or_else(Arc::default, |parent| parent.0.tree.clone());
        let (live, peak, holders) = Default::default();
        Self(Arc::new(Ledger { tree, parent, limit, live, peak, holders }))
    }

    /// Counts `bytes` until the charge is dropped.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), with the figures and holders of the budget that lacks room. A request
    /// above a whole limit fails before anything is reclaimed. [`Cycle`](crate::Error::Cycle) if another thread is
    /// reclaiming, and waits for this one.
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        self.obtain(bytes, || self.try_charge(Manner::Needed, bytes, |_| bytes.into(), || ()))
    }

    /// As [`Self::charge`], but takes only room that is free and that no request is waiting for.
    #[must_use = "dropping a charge releases it"]
    pub fn charge_if_free(&self, bytes: usize) -> Option<Charge> {
        self.try_charge(Manner::IfFree, bytes, |_| bytes.into(), || ()).ok()
    }

    /// Has `reclaimer` asked for memory when this budget, or one around it, is short. It is held weakly:
    /// dropping it ends the registration.
    pub fn register<R: Reclaim + 'static>(&self, reclaimer: &Arc<R>) {
        self.enrol(reclaimer);
    }

    /// This budget's own limit.
    pub fn limit_bytes(&self) -> usize {
        self.0.limit
    }

    /// The largest charge that would fit now with nothing reclaimed, here and in the budgets around.
    pub fn free_bytes(&self) -> usize {
        self.chain().map(|budget| budget.0.limit - budget.live()).fold(usize::MAX, usize::min)
    }

    /// The figures now.
    pub fn stats(&self) -> BudgetStats {
        let _tree = self.tree().lock();
        BudgetStats {
            live_bytes: self.live(),
            peak_bytes: self.0.peak.load(Relaxed),
            limit_bytes: self.0.limit,
        }
    }

    /// Starts the peak again from what is live.
    pub fn reset_peak(&self) {
        let _tree = self.tree().lock();
        self.0.peak.store(self.live(), Relaxed);
    }
}

impl Budget {
    /// This budget, then those around it.
    pub(crate) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.0.parent.as_ref())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether `other` counts all that this one does.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.chain().any(|budget| budget.is(other))
    }

    pub(super) fn live(&self) -> usize {
        self.0.live.load(Relaxed)
    }

    pub(super) fn tree(&self) -> &Lock<Tree> {
        &self.0.tree
    }

    /// What `holder` frees makes room in the budgets around too.
    pub(crate) fn enrol<H: Holder + 'static>(&self, holder: &Arc<H>) {
        let holder: Weak<dyn Holder> = Arc::<H>::downgrade(holder);
        for budget in self.chain() {
            let mut holders = budget.0.holders.lock();
            holders.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&holder));
            holders.push(holder.clone());
        }
    }

    /// Those registered by now, in that order.
    pub(super) fn holders(&self) -> Vec<Weak<dyn Holder>> {
        self.0.holders.lock().clone()
    }

    /// Makes the `change` to each budget of the chain and runs `commit`, as one step, if all have room.
    pub(super) fn take(
        &self,
        manner: Manner,
        change: impl Fn(&Self) -> Change,
        commit: impl FnOnce(),
    ) -> Result<(), Shortage<'_>> {
        let (tree, mut shortage) = (self.tree().lock(), Shortage::new());
        let changes: SmallVec<[_; 4]> = self.chain().map(|budget| (budget, change(budget))).collect();
        for &(budget, Change { added, freed }) in &changes {
            let reserved = tree.claim.as_ref().map_or(0, |claim| claim.reserved(budget, manner));
            let room = (budget.0.limit - budget.live()).saturating_sub(reserved) + freed;
            if added > room {
                shortage.push((budget, if added > budget.0.limit { usize::MAX } else { added - room }));
            }
        }
        if !shortage.is_empty() {
            return Err(shortage);
        }
        for (budget, Change { added, freed }) in changes {
            let live = budget.live() - freed + added;
            budget.0.live.store(live, Relaxed);
            budget.0.peak.store(live.max(budget.0.peak.load(Relaxed)), Relaxed);
        }
        commit();
        Ok(())
    }

    /// As [`Self::take`], for a change that includes `bytes` in every budget.
    pub(super) fn try_charge(
        &self,
        manner: Manner,
        bytes: usize,
        change: impl Fn(&Self) -> Change,
        commit: impl FnOnce(),
    ) -> Result<Charge, Shortage<'_>> {
        self.take(manner, change, commit).map(|()| Charge { budget: self.clone(), bytes })
    }

    /// Takes `bytes` off each budget of the chain.
    pub(super) fn release(&self, bytes: impl Fn(&Self) -> usize) {
        let _tree = self.tree().lock();
        for budget in self.chain() {
            let (live, bytes) = (budget.live(), bytes(budget));
            debug_assert!(bytes <= live, "only what was charged is released");
            budget.0.live.store(live.saturating_sub(bytes), Relaxed);
        }
    }
}

/// Whether a request is needed, or just welcome.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    Needed,
    IfFree,
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Budget").field(&self.stats()).finish()
    }
}

/// Bytes counted against a [`Budget`] until this is dropped.
#[derive(Debug)]
#[must_use = "dropping a charge releases it"]
pub struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Charge {
    /// How much is charged.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The budget that was charged.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Counts `bytes` instead, with no moment at which another thread could take the room.
    ///
    /// # Errors
    /// As for [`Budget::charge`]. The charge is then as it was.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let Self { budget, bytes: freed } = &*self;
        let change = Change { added: bytes, freed: *freed };
        budget.obtain(bytes, || budget.take(Manner::Needed, |_| change, || ()))?;
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.release(|_| self.bytes);
    }
}
