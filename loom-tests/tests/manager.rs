//! The manager's parts together, as it wires them: the real ledger, shelf, store and slot around a stand-in
//! for tensors.

// The sources have parts for the crate's own features, and more than these tests call.
#![allow(dead_code, unexpected_cfgs)]

use std::sync::{Arc, Weak};

use loom::thread;
use loom_tests::sync;

#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/arena/ledger.rs"]
mod ledger;
#[path = "../../src/policy"]
mod policy {
    pub mod checkpoint {
        pub mod store;
    }
    pub mod lazy {
        pub mod slot;
    }
    pub mod pool {
        pub mod shelf;
    }
    mod remat;
    mod slab;
}

use error::{Error, OutOfMemory, Result};
use ledger::{ALL_LEVELS, Ledger, Reclaim};
use policy::checkpoint::store::{Handle, Store};
use policy::lazy::slot::{Entry, Slot, Waits};
use policy::pool::shelf::Shelf;

/// Loom's own is too small for a debug build of the graph.
const STACK_BYTES: usize = 1 << 16;

/// One byte of the budget.
struct Block(Arc<Ledger>);

impl Drop for Block {
    fn drop(&mut self) {
        self.0.release(1, ALL_LEVELS);
    }
}

#[derive(Clone)]
struct Tensor {
    block: Arc<Block>,
    value: u32,
}

impl Handle for Tensor {
    fn identity(&self) -> u64 {
        Arc::as_ptr(&self.block).addr() as u64
    }
    fn bytes(&self) -> usize {
        1
    }
    fn owners(&self) -> usize {
        Arc::strong_count(&self.block)
    }
}

/// Gives a value from the sum of the inputs, or fails.
type Recipe = fn(u32) -> Option<u32>;

enum Part {
    Pool(Shelf<Block>),
    Checkpoints(Box<Store<Tensor, Recipe>>),
    Lazy(Slot<Tensor>),
}

impl Reclaim for Part {
    fn name(&self) -> &str {
        "a part"
    }
    fn held_bytes(&self) -> usize {
        unreachable!("only error messages ask")
    }
    fn restore_cost(&self) -> Option<f64> {
        match self {
            Self::Pool(shelf) => (shelf.bytes() > 0).then_some(0.0),
            Self::Checkpoints(store) => store.restore_cost(),
            Self::Lazy(slot) => slot.peek(|tensor| tensor.owners() == 1)?.then_some(9.0),
        }
    }
    fn reclaim(&self, _: usize) -> usize {
        match self {
            Self::Pool(shelf) => shelf.drop_coldest().unwrap_or(0),
            Self::Checkpoints(store) => store.evict().unwrap_or(0),
            Self::Lazy(slot) => slot.take_if(|tensor| tensor.owners() == 1).map_or(0, |_| 1),
        }
    }
}

struct Manager {
    ledger: Arc<Ledger>,
    parts: [Arc<Part>; 3],
    waits: Waits,
}

impl Manager {
    fn new(limit: usize) -> Self {
        let (shelf, store) = (Shelf::new(usize::MAX, usize::MAX), Box::new(Store::new()));
        let parts = [Part::Pool(shelf), Part::Checkpoints(store), Part::Lazy(Slot::new())].map(Arc::new);
        let ledger = Arc::new(Ledger::new(limit, None));
        parts.iter().for_each(|part| ledger.register(&(Arc::downgrade(part) as Weak<dyn Reclaim>)));
        Self { ledger, parts, waits: Waits::default() }
    }

    fn shelf(&self) -> &Shelf<Block> {
        let Part::Pool(shelf) = &*self.parts[0] else { unreachable!() };
        shelf
    }

    fn store(&self) -> &Store<Tensor, Recipe> {
        let Part::Checkpoints(store) = &*self.parts[1] else { unreachable!() };
        store
    }

    /// New memory, which may take any part's back.
    fn allocate(&self, value: u32) -> Result<Tensor> {
        self.ledger.charge_reclaiming(1, ALL_LEVELS).map_err(|_| OutOfMemory::default())?;
        Ok(Tensor { block: Arc::new(Block(self.ledger.clone())), value })
    }

    fn put(&self, tensor: Tensor) {
        assert!(Arc::into_inner(tensor.block).is_none_or(|block| self.shelf().put(block, 1)));
    }

    fn run(&self, recipe: &Recipe, inputs: &[Tensor]) -> Result<Tensor> {
        self.allocate(recipe(inputs.iter().map(|input| input.value).sum()).ok_or_else(|| Error::other("no"))?)
    }

    fn compute(&self, name: &str, inputs: &[&str], recipe: Recipe) {
        let inputs = self.store().acquire(inputs, |recipe, inputs| self.run(recipe, inputs)).unwrap();
        let value = self.run(&recipe, &inputs.values).unwrap();
        self.store().insert(name, value, 1.0, Some((recipe, &inputs)));
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        Ok(self.store().acquire(&[name], |recipe, inputs| self.run(recipe, inputs))?.values.swap_remove(0))
    }

    fn lazy(&self, thread: usize) -> Result<Tensor> {
        let Part::Lazy(slot) = &*self.parts[2] else { unreachable!() };
        match slot.enter(thread, &self.waits, Tensor::clone) {
            Entry::Ready(tensor) => Ok(tensor),
            Entry::Turn(turn) => self.allocate(7).inspect(|tensor| turn.finish(tensor.clone())),
            Entry::Cycle => Err(Error::Cycle),
        }
    }

    /// The values "1" to "`len`", each made from the one before, and all evicted.
    fn evicted_chain(&self, len: u32) {
        self.compute("1", &[], |_| Some(1));
        (2..=len)
            .for_each(|link| self.compute(&link.to_string(), &[&(link - 1).to_string()], |x| Some(x + 1)));
        while self.store().evict().is_some() {}
    }
}

/// Runs both sides at once, and then checks that the limit held, and that all memory can be had again.
fn race(limit: usize, set_up: fn(&Manager), sides: [fn(&Manager); 2]) {
    fn spawn(body: impl FnOnce() + Send + 'static) -> thread::JoinHandle<()> {
        thread::Builder::new().stack_size(STACK_BYTES).spawn(body).unwrap()
    }
    let run = move || {
        let manager = Arc::new(Manager::new(limit));
        set_up(&manager);
        let theirs = manager.clone();
        let other = spawn(move || sides[1](&theirs));
        sides[0](&manager);
        other.join().unwrap();

        let everything: Result<Vec<_>> = (0..limit).map(|_| manager.allocate(0)).collect();
        assert_eq!(manager.ledger.live_and_peak(), (limit, limit));
        drop(everything.expect("something stayed locked"));
        assert_eq!((manager.ledger.live(), manager.store().figures().bytes), (0, 0));
    };
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(2), 10_000);
    builder.check(move || spawn(run).join().unwrap());
}

#[test]
fn two_threads_restore_one_chain_in_the_room_that_each_needs() {
    let get_last = |manager: &Manager| assert_eq!(manager.get("5").unwrap().value, 5);
    race(4, |manager| manager.evicted_chain(5), [get_last; 2]);
}

#[test]
fn a_value_in_use_is_not_evicted() {
    let hold = |manager: &Manager| {
        let _in_use = manager.get("1").inspect(|_| assert_eq!(manager.store().residence("1"), Some(true)));
    };
    race(1, |manager| manager.compute("1", &[], |_| Some(1)), [hold, |manager| drop(manager.allocate(0))]);
}

#[test]
fn clearing_does_not_disturb_a_restoration() {
    let get = |manager: &Manager| {
        assert!(matches!(manager.get("2"), Ok(Tensor { value: 2, .. }) | Err(Error::NotFound(_))));
    };
    race(2, |manager| manager.evicted_chain(2), [get, |manager| manager.store().clear()]);
}

#[test]
fn a_recipe_that_fails_leaves_nothing_locked() {
    let set_up = |manager: &Manager| {
        manager.evicted_chain(1);
        let inputs = manager.store().acquire(&["1"], |recipe, inputs| manager.run(recipe, inputs)).unwrap();
        manager.store().insert("doomed", manager.allocate(2).unwrap(), 1.0, Some((|_| None, &inputs)));
        drop(inputs);
        while manager.store().evict().is_some() {}
    };
    race(2, set_up, [|manager| assert!(matches!(manager.get("doomed"), Err(Error::Other(_)))); 2]);
}

#[test]
fn the_pool_a_checkpoint_and_a_lazy_value_take_each_others_room() {
    let set_up = |manager: &Manager| {
        manager.evicted_chain(1);
        manager.put(manager.allocate(0).unwrap());
        manager.lazy(0).unwrap();
    };
    let restore = |manager: &Manager| {
        assert_eq!(manager.get("1").unwrap().value, 1);
        assert_eq!(manager.lazy(0).unwrap().value, 7);
    };
    let crowd = |manager: &Manager| {
        manager.put(manager.allocate(0).unwrap());
        assert_eq!(manager.lazy(1).unwrap().value, 7);
    };
    race(2, set_up, [restore, crowd]);
}

#[test]
fn memory_that_moves_from_the_checkpointer_to_the_pool_is_found() {
    let set_up =
        |manager: &Manager| ["a", "b"].iter().for_each(|name| manager.compute(name, &[], |_| Some(1)));
    let recycle = |manager: &Manager| {
        for name in ["a", "b"] {
            let tensor = manager.get(name).unwrap();
            manager.store().remove(name);
            manager.put(tensor);
        }
    };
    race(2, set_up, [|manager| drop(manager.allocate(0).unwrap()), recycle]);
}

#[test]
fn memory_that_is_borrowed_from_the_pool_and_returned_is_found() {
    let set_up = |manager: &Manager| {
        manager.compute("a", &[], |_| Some(1));
        manager.put(manager.allocate(0).unwrap());
    };
    let borrow = |manager: &Manager| {
        assert!(manager.shelf().take(1).is_none_or(|block| manager.shelf().put(block, 1)));
        let tensor = manager.get("a").unwrap();
        manager.store().remove("a");
        manager.put(tensor);
    };
    race(2, set_up, [|manager| drop(manager.allocate(0).unwrap()), borrow]);
}
