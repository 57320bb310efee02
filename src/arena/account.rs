//! Which budgets count one block of memory.

use smallvec::SmallVec;

use super::budget::{Change, Manner, Shortage};
use super::{Budget, Charge};
use crate::Result;
use crate::sync::Lock;

/// Sees that a block counts once in each budget. A budget that counts it is never within one that does not.
///
/// Budgets join it under their tree's lock, in one step with their charge.
#[allow(missing_debug_implementations, reason = "only sealed traits show it")]
pub struct Account {
    bytes: usize,
    budgets: Lock<Budgets>,
}

#[derive(Default)]
struct Budgets {
    /// Those of the `Budgeted` adaptors that the block came through. They release it as it goes back.
    signed: SmallVec<[Budget; 1]>,
    /// Each one that was charged on its own behalf, without those around it. They are released with the account.
    adopted: SmallVec<[Budget; 1]>,
}

impl Budgets {
    fn has_signed(&self, budget: &Budget) -> bool {
        self.signed.iter().any(|signed| signed.is_within(budget))
    }

    fn has_adopted(&self, budget: &Budget) -> bool {
        self.adopted.iter().any(|adopted| adopted.is(budget))
    }
}

impl Account {
    #[inline]
    pub(crate) fn new(bytes: usize) -> Self {
        Self { bytes, budgets: Lock::default() }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn counts_in(&self, budget: &Budget) -> bool {
        let budgets = self.budgets.lock();
        budgets.has_adopted(budget) || budgets.has_signed(budget)
    }

    /// What `budget` was charged by adoption.
    pub(super) fn adopted_bytes(&self, budget: &Budget) -> usize {
        if self.budgets.lock().has_adopted(budget) { self.bytes } else { 0 }
    }

    pub(crate) fn adopters(&self) -> SmallVec<[Budget; 1]> {
        self.budgets.lock().adopted.clone()
    }

    pub(crate) fn signers(&self) -> SmallVec<[Budget; 1]> {
        self.budgets.lock().signed.clone()
    }

    /// What the signer found paid is now its own to release.
    pub(crate) fn sign(&self, budget: &Budget) {
        let mut budgets = self.budgets.lock();
        budgets.adopted.retain(|adopted| !budget.is_within(adopted));
        budgets.signed.push(budget.clone());
    }

    /// Whether any budget counts the block.
    #[inline]
    pub(crate) fn is_counted(&mut self) -> bool {
        let Budgets { signed, adopted } = self.budgets.get_mut();
        !(signed.is_empty() && adopted.is_empty())
    }

    /// Has `budget` count the block, unless it does already.
    pub(crate) fn cover(&self, budget: &Budget) -> Result<()> {
        budget.obtain(self.bytes, || self.exchange(budget, 0, None)).map(drop)
    }

    /// As [`Self::cover`], but only in room that is free.
    pub(crate) fn cover_if_free(&self, budget: &Budget) -> bool {
        let change = |budget: &Budget| self.missing(budget).into();
        self.counts_in(budget) || budget.take(Manner::IfFree, change, || self.adopt(budget)).is_ok()
    }

    /// One attempt to cover the block and charge `extra` bytes, in place of a block that is about to be freed.
    pub(crate) fn exchange<'a>(
        &self,
        budget: &'a Budget,
        extra: usize,
        replaced: Option<&Self>,
    ) -> Result<Option<Charge>, Shortage<'a>> {
        let change = |budget: &Budget| Change {
            added: self.missing(budget).saturating_add(extra),
            freed: replaced.map_or(0, |replaced| replaced.adopted_bytes(budget)),
        };
        let commit = || {
            self.adopt(budget);
            replaced.inspect(|old| old.budgets.lock().adopted.retain(|other| !budget.is_within(other)));
        };
        match extra {
            0 => budget.take(Manner::Needed, change, commit).map(|()| None),
            _ => budget.try_charge(Manner::Needed, extra, change, commit).map(Some),
        }
    }

    /// Ends all adoptions but those of `kept` and the budgets around it.
    pub(crate) fn leave_all_but(&self, kept: Option<&Budget>) {
        let is_kept = |budget: &Budget| kept.is_some_and(|kept| kept.is_within(budget));
        let mut budgets = self.budgets.lock();
        if !budgets.adopted.iter().all(is_kept) {
            let (adopted, left): (_, SmallVec<[_; 1]>) = budgets.adopted.drain(..).partition(is_kept);
            budgets.adopted = adopted;
            drop(budgets);
            self.release(&left);
        }
    }

    fn missing(&self, budget: &Budget) -> usize {
        if self.counts_in(budget) { 0 } else { self.bytes }
    }

    fn adopt(&self, budget: &Budget) {
        let mut budgets = self.budgets.lock();
        for budget in budget.chain() {
            if !budgets.has_adopted(budget) && !budgets.has_signed(budget) {
                budgets.adopted.push(budget.clone());
            }
        }
    }

    fn release(&self, adopted: &[Budget]) {
        for adopter in adopted {
            adopter.release(|budget| if budget.is(adopter) { self.bytes } else { 0 });
        }
    }
}

impl Drop for Account {
    #[inline]
    fn drop(&mut self) {
        let adopted = std::mem::take(&mut self.budgets.get_mut().adopted);
        self.release(&adopted);
    }
}
