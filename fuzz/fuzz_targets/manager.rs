//! The manager against a model that never evicts: values are right, the books add up, and a request is
//! refused only when nothing is left to take back.

#![no_main]

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use arbitrary::{Arbitrary, Unstructured};
use tensorheap::policy::{Aggregator, Lazy, Manager};
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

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
}

/// A tensor of `len` bytes that all hold `mark`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Content {
    len: usize,
    mark: u8,
}

impl Content {
    fn make(self) -> Tensor<u8> {
        Tensor::full(&[self.len], self.mark)
    }

    fn check(self, tensor: &Tensor<u8>) {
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
    manager: Manager,
    saboteur: Saboteur,
    lazy: [Lazy<u8>; 3],
    aggregator: Aggregator,
    held: Vec<(Tensor<u8>, Content, Source)>,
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
    fn new(limit_bytes: usize) -> Self {
        let (manager, saboteur) = (Manager::new(limit_bytes), Saboteur::default());
        let lazy = LAZY_LENS.map(|len| {
            let saboteur = saboteur.clone();
            manager.lazy(9.0, move || saboteur.strike().map(|()| Content { len, mark: 7 }.make())).unwrap()
        });
        let (aggregator, held, checkpoints) = (manager.aggregator(), Vec::new(), BTreeMap::new());
        Self { manager, saboteur, lazy, aggregator, held, checkpoints, sum: None, clock: 0 }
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
                real.store(named(name), content.make(), cost.into())?;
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
                let added = self.aggregator.add(&Tensor::full(&[GRADIENT_LEN], value));
                added.inspect_err(|_| self.justify_refusal(GRADIENT_LEN * size_of::<f32>()))?;
                *self.sum.get_or_insert(0.0) += f32::from(value);
            }
            Op::Reset => {
                self.aggregator.reset();
                self.sum = None;
            }
            Op::Sabotage { after_runs } => self.saboteur.0.store(after_runs % 8, Relaxed),
        }
        Ok(())
    }

    fn enter(&mut self, name: &'static str, content: Content, has_recipe: bool, entangled: bool) {
        let pinned = self.checkpoints.get(name).is_some_and(|old| old.pinned);
        self.checkpoints
            .insert(name, Checkpoint { content, version: self.clock, has_recipe, pinned, entangled });
        assert!(self.manager.checkpoints().is_resident(name));
    }

    fn receive(&mut self, tensor: Tensor<u8>, content: Content, source: Source, hold: bool) {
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
        let stats = self.manager.stats();
        if bytes > stats.limit_bytes {
            return;
        }
        assert!(stats.live_bytes + bytes > stats.limit_bytes && stats.pool.pooled_bytes == 0);
        for (index, lazy) in self.lazy.iter().enumerate() {
            assert!(!lazy.is_computed() || self.holds(Source::Lazy { index }));
        }
        for (name, checkpoint) in &self.checkpoints {
            let may_stay = self.must_stay(checkpoint) || checkpoint.entangled || checkpoint.content.len == 0;
            assert!(may_stay || !self.manager.checkpoints().is_resident(name), "{name} could have gone");
        }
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

        // What a policy handed out is counted as the program's once the policy has let go of it.
        let own: usize = self.held.iter().filter(|held| held.2 == Source::Pool).map(|held| held.1.len).sum();
        let all: usize = self.held.iter().map(|held| held.1.len).sum();
        let parts = stats.pool.pooled_bytes
            + stats.checkpoints.resident_bytes
            + stats.lazy_bytes
            + stats.aggregator_bytes;
        assert!((parts + own..=parts + all).contains(&stats.live_bytes), "{stats:?}");
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&limit_bytes, ops)) = input.split_first() else { return };
    let (mut world, mut ops) = (World::new(limit_bytes.into()), Unstructured::new(ops));
    // Not a `Vec<Op>`, which would end at every other byte.
    while !ops.is_empty()
        && let Ok(op) = ops.arbitrary()
    {
        let was_sabotaged = world.saboteur.0.load(Relaxed) > 0;
        let outcome = world.apply(&op);
        world.check(outcome, was_sabotaged);
    }
    let budget = world.manager.budget().clone();
    drop(world);
    assert_eq!(budget.stats().live_bytes, 0);
});
