//! What happens when a request does not fit: the budget's protocol, as `docs/architecture.md` explains it.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use smallvec::SmallVec;

use super::budget::{Manner, Shortage};
use super::{Budget, Holder, inquiry};
use crate::sync::{Flight, Leader, thread_local};
use crate::{Error, OutOfMemory, Result};

/// One round asks every holder, and then awaits what is in transit. The second finds what has arrived meanwhile, and the
/// third what one holder has let go of for another to free.
const ROUNDS: usize = 3;

/// When one step of a claim takes this long, requests that fit may pass it: a reclaimer may be waiting for their thread.
/// Less stalls them less, and lets them take more of what a slow reclaimer frees.
const PATIENCE: Duration = Duration::from_millis(50);

thread_local! {
    /// Whether this thread is inside a holder, where asking for more could recurse or deadlock.
    static IS_RECLAIMING: Cell<bool> = const { Cell::new(false) };
}

/// The one request of a tree that may take memory back. The room that it needs is reserved for it.
pub(super) struct Claim {
    flight: Flight,
    budget: Budget,
    bytes: usize,
    /// Counts its steps. `None` while nothing may come between it and its room.
    step: Option<usize>,
    is_stalled: bool,
}

impl Claim {
    pub(super) fn reserved(&self, budget: &Budget, manner: Manner) -> usize {
        let may_pass = manner == Manner::Needed && (self.is_stalled || !self.flight.is_anothers());
        if may_pass || self.flight.is_over() || !self.budget.is_within(budget) { 0 } else { self.bytes }
    }
}

impl Budget {
    /// Repeats `attempt`, which asks for at most `bytes` more, and takes memory back until it succeeds.
    #[inline]
    pub(crate) fn obtain<'a, T>(
        &'a self,
        bytes: usize,
        mut attempt: impl FnMut() -> Result<T, Shortage<'a>>,
    ) -> Result<T> {
        attempt().or_else(|shortage| inquiry::aside(|| self.make_room(bytes, shortage, &mut attempt)))
    }

    /// Tells requests that are about to be refused to wait for the result's drop, since memory is about to be freed or to
    /// become reclaimable. A holder calls it before it unlocks what it has taken out, or charges what it will put in.
    pub(crate) fn transit<'a>(budgets: impl IntoIterator<Item = &'a Self>) -> Option<Leader> {
        let mut leader = None;
        for budget in budgets {
            let transits = &mut budget.tree().lock().transits;
            transits.retain(|transit| !transit.is_over());
            transits.push(leader.get_or_insert_with(Leader::new).flight());
        }
        leader
    }

    #[cold]
    fn make_room<'a, T>(
        &'a self,
        bytes: usize,
        shortage: Shortage<'a>,
        attempt: Attempt<'a, '_, T>,
    ) -> Result<T> {
        if IS_RECLAIMING.with(Cell::get) {
            return Err(refusal(bytes, &shortage, false));
        }
        let _reclaiming = Reclaiming::begin();
        if shortage.iter().any(|&(_, lacking)| lacking == usize::MAX) {
            return Err(refusal(bytes, &shortage, true));
        }
        let turn = loop {
            let (flight, step) = match Turn::take(self, bytes) {
                Ok(turn) => break turn,
                Err(running) => running,
            };
            let waited = flight.wait_for(PATIENCE);
            if let Some(claim) = &mut self.tree().lock().claim {
                claim.is_stalled |= claim.flight.is(&flight) && step.is_some() && claim.step == step;
            }
            match attempt() {
                Ok(outcome) => return Ok(outcome),
                Err(_) => waited?,
            };
        };
        turn.search(attempt).map_err(|shortage| refusal(bytes, &shortage, true))
    }
}

type Attempt<'a, 'f, T> = &'f mut dyn FnMut() -> Result<T, Shortage<'a>>;

/// Has the tree's claim, until it is dropped.
struct Turn<'a> {
    budget: &'a Budget,
    steps: Cell<usize>,
    _leader: Leader,
}

impl<'a> Turn<'a> {
    /// Or else gives the flight and the step of the claim that is in the way.
    fn take(budget: &'a Budget, bytes: usize) -> Result<Self, (Flight, Option<usize>)> {
        let mut tree = budget.tree().lock();
        if let Some(claim) = tree.claim.as_ref().filter(|claim| !claim.flight.is_over()) {
            return Err((claim.flight.clone(), claim.step));
        }
        let leader = Leader::new();
        let (flight, step) = (leader.flight(), Some(0));
        tree.claim = Some(Claim { flight, budget: budget.clone(), bytes, step, is_stalled: false });
        Ok(Self { budget, steps: Cell::new(0), _leader: leader })
    }

    fn step(&self, may_be_passed: bool) {
        self.steps.set(self.steps.get() + 1);
        if let Some(claim) = &mut self.budget.tree().lock().claim {
            (claim.step, claim.is_stalled) = (may_be_passed.then(|| self.steps.get()), false);
        }
    }

    /// It ends, since each step frees memory of a policy that nobody has refilled, makes a new low, or uses up a chance.
    fn search<T>(&self, attempt: Attempt<'a, '_, T>) -> Result<T, Shortage<'a>> {
        for _ in 0..ROUNDS {
            let chances: Vec<_> = self.budget.chain().map(|budget| (budget, Chance::all(budget))).collect();
            let mut has_waited = false;
            'steps: loop {
                self.step(true);
                let shortage: SmallVec<[_; 2]> = match attempt() {
                    Ok(outcome) => return Ok(outcome),
                    Err(shortage) => {
                        shortage.iter().map(|&(full, wanted)| (full, wanted, full.live())).collect()
                    }
                };
                for (full, wanted, live) in shortage {
                    let (_, chances) =
                        chances.iter().find(|(budget, _)| budget.is(full)).expect("it is ours");
                    let offers = offers(chances);
                    // Room further out helps only if a loss may yet be enough here.
                    if offers.is_empty() {
                        break;
                    }
                    for Offer { is_loss, holder, chance, .. } in offers {
                        if !is_loss {
                            chance.ask(&*holder, full, wanted, live);
                            continue 'steps;
                        } else if !std::mem::replace(&mut has_waited, true) {
                            // What is on its way may make the loss needless.
                            self.await_transits();
                            continue 'steps;
                        } else if let Some(outcome) = self.sacrifice(attempt) {
                            return Ok(outcome);
                        }
                    }
                }
                break;
            }
            self.await_transits();
        }
        attempt()
    }

    fn await_transits(&self) {
        let transits = self.budget.tree().lock().transits.clone();
        // One that waits for us cannot help us.
        transits.iter().for_each(|transit| _ = transit.wait());
    }

    /// Gives up what cannot be restored, if that is enough for every budget that is short.
    fn sacrifice<T>(&self, attempt: Attempt<'a, '_, T>) -> Option<T> {
        let pledges = Leader::new();
        let pledged = |budget: &Budget, wanted| {
            alive(&budget.holders()).map(|holder| holder.pledge(wanted, pledges.flight())).sum::<usize>()
        };
        self.step(false);
        // The attempt may count on something of our own holders' too.
        pledged(self.budget, 0);
        let mut outcome = attempt();
        let is_enough = |&(budget, wanted): &(&Budget, usize)| pledged(budget, wanted) >= wanted;
        if outcome.as_ref().is_err_and(|shortage| shortage.iter().all(is_enough)) {
            while let Err(shortage) = &outcome
                && let Some((_, holder)) = cheapest_loss(shortage[0].0)
            {
                holder.lose();
                outcome = attempt();
            }
        }
        self.step(true);
        outcome.ok()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.budget.tree().lock().claim.take_if(|claim| claim.flight.is(&self._leader.flight()));
    }
}

fn alive(holders: &[Weak<dyn Holder>]) -> impl Iterator<Item = Arc<dyn Holder>> {
    holders.iter().filter_map(Weak::upgrade)
}

/// A holder's standing with one budget, for one round.
struct Chance {
    holder: Weak<dyn Holder>,
    /// The live bytes that it must get below to be asked again, or `None` once it has failed to.
    mark: Cell<Option<usize>>,
    /// What it must keep less than, when what it gives frees nothing because others share the storage.
    least_kept: Cell<usize>,
}

impl Chance {
    fn all(budget: &Budget) -> Vec<Self> {
        let new = |holder| Self { holder, mark: Some(usize::MAX).into(), least_kept: usize::MAX.into() };
        budget.holders().into_iter().map(new).collect()
    }

    /// `live` is from before the holders named their costs, which a user's may have refilled a policy to do.
    fn ask(&self, holder: &dyn Holder, full: &Budget, wanted: usize, live: usize) {
        let before = full.live();
        let (kept, after) = (holder.give(wanted), full.live());
        let is_progress = |kept| after < before || kept < self.least_kept.replace(kept);
        if !(before <= live && kept.is_some_and(is_progress)) {
            self.mark.set(self.mark.get().is_some_and(|mark| after < mark.min(before)).then_some(after));
        }
    }
}

struct Offer<'a> {
    cost: f64,
    is_loss: bool,
    holder: Arc<dyn Holder>,
    chance: &'a Chance,
}

/// Who has something to give or to lose, cheapest first.
fn offers(chances: &[Chance]) -> Vec<Offer<'_>> {
    let mut offers = Vec::new();
    for chance in chances {
        let Some(holder) = chance.holder.upgrade() else { continue };
        let offer = |is_loss, cost| Offer { cost, is_loss, holder: holder.clone(), chance };
        offers.extend(chance.mark.get().and_then(|_| holder.cost()).map(|cost| offer(false, cost)));
        offers.extend(holder.cost_of_loss().map(|cost| offer(true, cost)));
    }
    offers.sort_by(|a, b| a.cost.total_cmp(&b.cost).then(a.is_loss.cmp(&b.is_loss)));
    offers
}

fn cheapest_loss(budget: &Budget) -> Option<(f64, Arc<dyn Holder>)> {
    let offer = |holder: Arc<dyn Holder>| Some((holder.cost_of_loss()?, holder));
    alive(&budget.holders()).filter_map(offer).min_by(|a, b| a.0.total_cmp(&b.0))
}

/// A reclaimer whose own allocation failed may hold the lock that `held_bytes` takes: then we `may_ask` nobody.
fn refusal(requested: usize, shortage: &Shortage<'_>, may_ask: bool) -> Error {
    let (full, _) = shortage.iter().find(|&&(_, lacking)| lacking == usize::MAX).unwrap_or(&shortage[0]);
    let describe = |holder: Arc<dyn Holder>| (holder.name().to_owned(), holder.held_bytes());
    let mut holders: Vec<_> = alive(&full.holders()).filter(|_| may_ask).map(describe).collect();
    let rest = holders.iter().fold(full.live(), |rest, (_, bytes)| rest.saturating_sub(*bytes));
    if rest > 0 && !holders.is_empty() {
        holders.push(("the rest of the program".to_owned(), rest));
    }
    let (live, limit) = (Some(full.live()), Some(full.limit_bytes()));
    OutOfMemory { requested, live, limit, holders, ..OutOfMemory::default() }.into()
}

struct Reclaiming;

impl Reclaiming {
    fn begin() -> Self {
        IS_RECLAIMING.with(|flag| flag.set(true));
        Self
    }
}

impl Drop for Reclaiming {
    fn drop(&mut self) {
        IS_RECLAIMING.with(|flag| flag.set(false));
    }
}
