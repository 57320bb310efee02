//! A manager and a dataset cache in nested budgets, beside a reclaimer that misbehaves, against a model that never
//! evicts. Values are right; the budget counts what the allocator sees; what fits is not refused; a refusal loses nothing.

#![no_main]

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use arbitrary::{Arbitrary, Unstructured};
use tensorheap::allocator_api2::alloc::{AllocError, Allocator, Global, Layout};
use tensorheap::arena::{Budget, Charge, Reclaim};
use tensorheap::policy::dataset::{DatasetCache, DatasetOptions, Eviction};
use tensorheap::policy::{Aggregator, Lazy, Manager, PoolOptions};
use tensorheap::{Error, Result};

type Tensor = tensorheap::tensor::Tensor<u8, Counted>;

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const LAZY_LENS: [usize; 3] = [5, 12, 30];
const GRADIENT_LEN: usize = 3;

#[derive(Arbitrary, Debug)]
enum Op {
    Take { len: u8, mark: u8 },
    LetGo { index: u8, to_pool: bool },
    Squeeze { len: u8 },
    Trim { keep: u8 },
    Store { name: u8, len: u8, mark: u8, cost: u8 },
    Compute { name: u8, inputs: [Option<u8>; 3], len: u8, cost: u8 },
    View { name: u8, input: u8 },
    Get { name: u8, hold: bool },
    Pin { name: u8 },
    Unpin { name: u8 },
    Remove { name: u8 },
    GetLazy { index: u8, hold: bool },
    ClearLazy { index: u8 },
    Add { value: u8 },
    Reset,
    Sabotage { after_runs: u8 },
    Read { id: u8, store_as: Option<u8> },
    Invalidate { id: u8 },
    Hoard { len: u8, mood: Mood, cost: f32 },
}

/// The bytes of the tensors that exist, by the allocator's own count.
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
struct Counted;

/// Only a tensor's elements are aligned so far.
fn tensor_bytes(layout: Layout) -> usize {
    if layout.align() == 64 { layout.size() } else { 0 }
}

// SAFETY: it forwards.
unsafe impl Allocator for Counted {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        ALLOCATED.fetch_add(tensor_bytes(layout), Relaxed);
        Global.allocate(layout)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        ALLOCATED.fetch_sub(tensor_bytes(layout), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { Global.deallocate(block, layout) }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Mood {
    Honest,
    Lying,
    Refilling,
    Greedy,
}

/// A user's reclaimer. Whatever its mood, it claims success.
struct Hoarder {
    budget: Budget,
    charges: Mutex<Vec<Charge>>,
    mood_and_cost: Mutex<(Mood, f32)>,
}

impl Hoarder {
    fn mood(&self) -> Mood {
        self.mood_and_cost.lock().unwrap().0
    }

    fn take(&self, bytes: usize) {
        let charge = self.budget.charge(bytes);
        self.charges.lock().unwrap().extend(charge);
    }
}

impl Reclaim for Hoarder {
    fn name(&self) -> &str {
        "the hoarder"
    }

    fn held_bytes(&self) -> usize {
        self.charges.lock().unwrap().iter().map(Charge::bytes).sum()
    }

    fn restore_cost(&self) -> Option<f64> {
        Some(self.mood_and_cost.lock().unwrap().1.into())
    }

    fn reclaim(&self, wanted_bytes: usize) -> usize {
        let free = || self.charges.lock().unwrap().pop().map(|charge| charge.bytes());
        match self.mood() {
            Mood::Honest => _ = free(),
            Mood::Lying => {}
            Mood::Refilling => free().into_iter().for_each(|bytes| self.take(bytes)),
            Mood::Greedy => self.take(1),
        }
        wanted_bytes
    }
}

/// A tensor of `len` bytes that all hold `mark`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Content {
    len: usize,
    mark: u8,
}

impl Content {
    fn make(self) -> Tensor {
        Tensor::full_in(&[self.len], self.mark, Counted)
    }

    fn of_sample(id: u8) -> Self {
        Self { len: 1 + usize::from(id) * 5, mark: id }
    }

    fn check(self, tensor: &Tensor) {
        assert_eq!(tensor.as_slice().unwrap(), vec![self.mark; self.len]);
    }

    fn sum(self) -> u64 {
        self.len as u64 * u64::from(self.mark)
    }
}

struct Checkpoint {
    content: Content,
    version: usize,
    has_recipe: bool,
    pinned: bool,
    /// It was the input of a recipe while it had none, or shares storage, so it may have to stay.
    entangled: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Pool,
    Checkpoint { version: usize },
    Lazy { index: usize },
}

/// Counts recipe runs down, and then has one panic and the next fail.
#[derive(Clone, Default)]
struct Saboteur(Arc<AtomicU8>);

impl Saboteur {
    fn strike(&self) -> Result<()> {
        match self.0.fetch_update(Relaxed, Relaxed, |runs| runs.checked_sub(1)) {
            // Not `panic!`, whose hook would end the fuzzer.
            Ok(2) => resume_unwind(Box::new("sabotage")),
            Ok(1) => Err(Error::other("sabotage")),
            _ => Ok(()),
        }
    }
}

struct World {
    /// Around the manager's budget and the cache's.
    whole: Budget,
    manager: Manager<Counted>,
    cache: DatasetCache<u8, Tensor>,
    hoarder: Arc<Hoarder>,
    saboteur: Saboteur,
    lazy: [Lazy<u8, Counted>; 3],
    aggregator: Aggregator<f32, Counted>,
    held: Vec<(Tensor, Content, Source)>,
    checkpoints: BTreeMap<&'static str, Checkpoint>,
    sum: Option<f32>,
    clock: usize,
}

fn named(index: u8) -> &'static str {
    NAMES[usize::from(index) % NAMES.len()]
}

fn length(len: u8) -> usize {
    usize::from(len % 40)
}

/// What a recipe makes of its inputs' sums.
fn mix(sums: impl Iterator<Item = u64>) -> u8 {
    sums.fold(1, |mixed, sum| (mixed * 31 + sum) % 251) as u8
}

impl World {
    fn new([whole, managed, cached]: [usize; 3]) -> Self {
        let (whole, saboteur) = (Budget::new(whole), Saboteur::default());
        let manager = Manager::with_options_in(whole.child(managed), PoolOptions::new(), Counted);
        let options = DatasetOptions::new().budget(whole.child(cached)).cost_per_byte((cached % 3) as f64);
        let eviction = [Eviction::Never, Eviction::LeastRecentlyUsed][cached % 2];
        let cache = options.eviction(eviction).build_fn([], |&id| Ok(Content::of_sample(id).make()));
        let (budget, mood_and_cost) = (manager.budget().clone(), Mutex::new((Mood::Honest, 0.0)));
        let hoarder = Arc::new(Hoarder { budget, charges: Mutex::default(), mood_and_cost });
        manager.budget().register(&hoarder);
        let lazy = LAZY_LENS.map(|len| {
            let saboteur = saboteur.clone();
            manager.lazy(9.0, move || saboteur.strike().map(|()| Content { len, mark: 7 }.make())).unwrap()
        });
        let (aggregator, held, checkpoints) = (manager.aggregator(), Vec::new(), BTreeMap::new());
        Self {
            whole,
            manager,
            cache,
            hoarder,
            saboteur,
            lazy,
            aggregator,
            held,
            checkpoints,
            sum: None,
            clock: 0,
        }
    }

    /// The model changes only if the call succeeds.
    fn apply(&mut self, op: &Op) -> Result<()> {
        let (pool, real) = (self.manager.pool().clone(), self.manager.checkpoints().clone());
        self.clock += 1;
        match *op {
            Op::Take { len, mark } => {
                let len = length(len);
                let mut tensor = pool.zeros::<u8>(&[len]).inspect_err(|_| self.justify_refusal(len))?;
                Content { len, mark: 0 }.check(&tensor);
                tensor.fill(mark).unwrap();
                self.held.push((tensor.keep(), Content { len, mark }, Source::Pool));
            }
            Op::LetGo { index, to_pool } => {
                if let Some(index) = usize::from(index).checked_rem(self.held.len()) {
                    let (tensor, ..) = self.held.swap_remove(index);
                    let _ = to_pool && pool.put(tensor);
                }
            }
            Op::Squeeze { len } => {
                drop(
                    self.manager
                        .budget()
                        .charge(len.into())
                        .inspect_err(|_| self.justify_refusal(len.into()))?,
                );
            }
            Op::Trim { keep } => {
                let (before, keep) = (pool.stats().pooled_bytes, f64::from(keep) / 255.0);
                let left = before - pool.trim(keep).unwrap();
                assert!(pool.stats().pooled_bytes == left && left as f64 <= (before as f64 * keep).ceil());
            }
            Op::Store { name, len, mark, cost } => {
                let content = Content { len: length(len), mark };
                let stored = real.store(named(name), content.make(), cost.into());
                // The name's old value pays for the new, but is no spare room besides.
                stored.inspect_err(|_| self.justify_refusal_beside(content.len, named(name)))?;
                self.enter(named(name), content, false, false);
            }
            Op::Compute { name, inputs, len, cost } => {
                let inputs: Vec<_> = inputs.into_iter().flatten().map(named).collect();
                let (count, len, saboteur) = (inputs.len(), length(len), self.saboteur.clone());
                let tensor = real.compute(named(name), &inputs, cost.into(), move |run| {
                    let mut output = pool.get(&[len])?;
                    saboteur.strike()?;
                    output.fill(mix((0..count).map(|index| run.input::<u8>(index).unwrap().sum())))?;
                    Ok(output.keep())
                })?;
                let mark = mix(inputs.iter().map(|input| self.checkpoints[input].content.sum()));
                Content { len, mark }.check(&tensor);
                for (_, input) in self.checkpoints.iter_mut().filter(|(name, _)| inputs.contains(name)) {
                    input.entangled |= !input.has_recipe;
                }
                self.enter(named(name), Content { len, mark }, true, false);
            }
            Op::View { name, input } => {
                real.compute(named(name), &[named(input)], 0.0, |run| run.input::<u8>(0).cloned())?;
                let input = self.checkpoints.get_mut(named(input)).unwrap();
                input.entangled = true;
                let content = input.content;
                self.enter(named(name), content, true, true);
            }
            Op::Get { name, hold } => {
                let tensor = real.get::<u8>(named(name))?;
                let Checkpoint { content, version, .. } = self.checkpoints[named(name)];
                self.receive(tensor, content, Source::Checkpoint { version }, hold);
            }
            Op::Pin { name } => {
                real.pin(named(name))?;
                self.checkpoints.get_mut(named(name)).unwrap().pinned = true;
            }
            Op::Unpin { name } => {
                let model = self.checkpoints.get_mut(named(name));
                assert_eq!(real.unpin(named(name)), model.is_some_and(|old| std::mem::take(&mut old.pinned)));
            }
            // Rarely, or no graph would grow deep.
            Op::Remove { name: 240.. } => {
                real.clear();
                self.checkpoints.clear();
                assert_eq!(real.stats().resident_bytes, 0);
            }
            Op::Remove { name } => {
                assert_eq!(real.remove(named(name)), self.checkpoints.remove(named(name)).is_some());
            }
            Op::GetLazy { index, hold } => {
                let index = usize::from(index) % LAZY_LENS.len();
                let content = Content { len: LAZY_LENS[index], mark: 7 };
                self.receive(self.lazy[index].get()?, content, Source::Lazy { index }, hold);
                assert!(self.lazy[index].is_computed());
            }
            Op::ClearLazy { index } => self.lazy[usize::from(index) % LAZY_LENS.len()].clear(),
            Op::Add { value } => {
                let added = self.aggregator.add(&Content { len: GRADIENT_LEN, mark: value }.make());
                added.inspect_err(|_| self.justify_refusal(GRADIENT_LEN * size_of::<f32>()))?;
                *self.sum.get_or_insert(0.0) += f32::from(value);
            }
            Op::Reset => {
                self.aggregator.reset();
                self.sum = None;
            }
            Op::Sabotage { after_runs } => self.saboteur.0.store(after_runs % 8, Relaxed),
            Op::Read { id, store_as } => {
                let (sample, content) = (self.cache.get(&(id % 8)).unwrap(), Content::of_sample(id % 8));
                content.check(&sample);
                if let Some(name) = store_as {
                    real.store(named(name), Tensor::clone(&sample), 1.0)?;
                    self.enter(named(name), content, false, true);
                }
            }
            Op::Invalidate { id } => _ = self.cache.invalidate(&(id % 8)),
            Op::Hoard { len, mood, cost } => {
                *self.hoarder.mood_and_cost.lock().unwrap() = (mood, cost);
                self.hoarder.take(1 + length(len));
            }
        }
        Ok(())
    }

    fn enter(&mut self, name: &'static str, content: Content, has_recipe: bool, entangled: bool) {
        let pinned = self.checkpoints.get(name).is_some_and(|old| old.pinned);
        self.checkpoints
            .insert(name, Checkpoint { content, version: self.clock, has_recipe, pinned, entangled });
        assert!(self.manager.checkpoints().is_resident(name));
    }

    fn receive(&mut self, tensor: Tensor, content: Content, source: Source, hold: bool) {
        content.check(&tensor);
        self.held.extend(hold.then_some((tensor, content, source)));
    }

    fn holds(&self, source: Source) -> bool {
        self.held.iter().any(|held| held.2 == source)
    }

    fn must_stay(&self, checkpoint: &Checkpoint) -> bool {
        checkpoint.pinned || self.holds(Source::Checkpoint { version: checkpoint.version })
    }

    fn justify_refusal(&self, bytes: usize) {
        self.justify_refusal_beside(bytes, "");
    }

    /// One of the budgets has given back all that can be restored, and would be short even without the rest.
    fn justify_refusal_beside(&self, bytes: usize, replaced: &str) {
        let [inner, whole] = [self.manager.budget(), &self.whole].map(Budget::stats);
        if bytes > inner.limit_bytes.min(whole.limit_bytes) {
            return;
        }
        assert_eq!(self.manager.pool().stats().pooled_bytes, 0);
        assert!(self.hoarder.mood() != Mood::Honest || self.hoarder.held_bytes() == 0);
        for (index, lazy) in self.lazy.iter().enumerate() {
            assert!(!lazy.is_computed() || self.holds(Source::Lazy { index }));
        }
        let mut losable = 0;
        for (&name, checkpoint) in &self.checkpoints {
            let may_stay = self.must_stay(checkpoint) || checkpoint.entangled || checkpoint.content.len == 0;
            if !may_stay && self.manager.checkpoints().is_resident(name) {
                assert!(!checkpoint.has_recipe || name == replaced, "{name} could have gone");
                losable += checkpoint.content.len;
            }
        }
        let [inner_is_short, whole_is_short] =
            [inner, whole].map(|budget| budget.live_bytes - losable + bytes > budget.limit_bytes);
        assert!(inner_is_short || (whole_is_short && self.cache.stats().samples == 0), "{bytes} bytes fit");
    }

    fn available(&self) -> [bool; NAMES.len()] {
        NAMES.map(|name| self.manager.checkpoints().contains(name))
    }

    fn check(&self, outcome: Result<()>, was_sabotaged: bool) {
        match outcome {
            Ok(()) | Err(Error::OutOfMemory(_)) => {}
            Err(Error::NotFound(name)) => assert!(!self.checkpoints.contains_key(&*name)),
            Err(Error::Evicted(name)) => assert!(!self.checkpoints[&*name].has_recipe),
            Err(Error::Other(_) | Error::Panicked(_)) if was_sabotaged => {}
            Err(error) => panic!("{error}"),
        }
        let (stats, real) = (self.manager.stats(), self.manager.checkpoints());
        assert!(stats.peak_bytes <= stats.limit_bytes);
        assert_eq!(stats.checkpoints.checkpoints, self.checkpoints.len());
        for (name, checkpoint) in &self.checkpoints {
            assert!(real.contains(name) || !checkpoint.has_recipe, "{name} was lost");
            assert!(real.is_resident(name) || !self.must_stay(checkpoint), "{name} was evicted");
        }
        self.held.iter().for_each(|(tensor, content, _)| content.check(tensor));
        assert_eq!(self.aggregator.sum().and_then(|sum| sum.get(&[GRADIENT_LEN - 1])), self.sum);

        let whole = self.whole.stats();
        assert_eq!(whole.live_bytes, ALLOCATED.load(Relaxed) + self.hoarder.held_bytes());
        assert!(whole.peak_bytes <= whole.limit_bytes);
        let own: usize = self.held.iter().filter(|held| held.2 == Source::Pool).map(|held| held.1.len).sum();
        let parts = stats.pool.pooled_bytes
            + stats.checkpoints.resident_bytes
            + stats.lazy_bytes
            + stats.aggregator_bytes;
        assert!(parts + own <= stats.live_bytes, "{stats:?}");
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((limits, ops)) = input.split_first_chunk() else { return };
    let (mut world, mut ops) = (World::new(limits.map(usize::from)), Unstructured::new(ops));
    // Not a `Vec<Op>`, which would end at every other byte.
    while !ops.is_empty()
        && let Ok(op) = ops.arbitrary()
    {
        let (was_sabotaged, available) = (world.saboteur.0.load(Relaxed) > 0, world.available());
        let outcome = world.apply(&op);
        // A recipe's own requests may have succeeded before it failed.
        let ran_recipes =
            matches!(op, Op::Compute { .. } | Op::View { .. } | Op::Get { .. } | Op::Pin { .. });
        assert!(outcome.is_ok() || ran_recipes || world.available() == available, "{op:?} lost a value");
        world.check(outcome, was_sabotaged);
    }
    let budget = world.whole.clone();
    drop(world);
    assert_eq!((budget.stats().live_bytes, ALLOCATED.load(Relaxed)), (0, 0));
});
