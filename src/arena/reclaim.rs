//! Those who can give memory back.

use crate::sync::Flight;

/// Something that holds memory charged to a budget, and can give it back under pressure.
///
/// The methods run on a thread that is short of memory, with no lock of the budget's held. Of the budgets under one root,
/// only one thread reclaims at a time. They may free and allocate; an allocation made inside them fits or fails, and asks
/// nobody. They must not wait for a lock that is held around allocations: use `try_lock` for such a lock.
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
    /// It may release less than `wanted_bytes`. While it is the cheapest, and brings the budget's live bytes to a new
    /// low, it is asked again. Once it does not, it is left alone until the others have had their turn, and gets two more
    /// chances.
    fn reclaim(&self, wanted_bytes: usize) -> usize;
}

/// A [`Reclaim`] as the budget sees it, or a policy. Only the thread that has the tree's claim takes from it.
pub(crate) trait Holder: Send + Sync {
    fn name(&self) -> &str;

    fn held_bytes(&self) -> usize;

    /// The cost per byte of what it would give next.
    fn cost(&self) -> Option<f64> {
        None
    }

    /// Gives up something that can be restored. If it is sure that it did, it tells how much it still keeps, in any one unit.
    fn give(&self, _wanted_bytes: usize) -> Option<usize> {
        None
    }

    /// The cost per byte of what it would lose next.
    fn cost_of_loss(&self) -> Option<f64> {
        None
    }

    /// The bytes that it can lose, counted as far as `wanted_bytes`. Nobody may take them up `during` this flight.
    fn pledge(&self, _wanted_bytes: usize, _during: Flight) -> usize {
        0
    }

    /// Gives up something that cannot be restored.
    fn lose(&self) {}
}

impl<R: Reclaim> Holder for R {
    fn name(&self) -> &str {
        Reclaim::name(self)
    }

    fn held_bytes(&self) -> usize {
        Reclaim::held_bytes(self)
    }

    fn cost(&self) -> Option<f64> {
        self.restore_cost()
    }

    fn give(&self, wanted_bytes: usize) -> Option<usize> {
        self.reclaim(wanted_bytes);
        None
    }
}
