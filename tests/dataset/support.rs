use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use tensorheap::Result;
use tensorheap::policy::dataset::{DatasetCache, DatasetOptions};
use tensorheap::tensor::Tensor;

pub const KIB: usize = 1024;

pub type Cache = DatasetCache<usize, Tensor<u32>>;

/// A sample of 1 KiB, filled with its id.
pub fn load(id: &usize) -> Result<Tensor<u32>> {
    Tensor::try_full(&[KIB / 4], *id as u32)
}

pub fn id_of(sample: &Tensor<u32>) -> usize {
    sample.as_slice().unwrap()[0] as usize
}

pub fn room_for(samples: usize) -> DatasetOptions {
    DatasetOptions::new().max_bytes(samples * KIB)
}

/// Which of the first 1,000 ids are cached.
pub fn kept(cache: &Cache) -> Vec<usize> {
    (0..1000).filter(|id| cache.peek(id).is_some()).collect()
}

pub fn read(cache: &Cache, ids: impl IntoIterator<Item = usize>) {
    ids.into_iter().for_each(|id| assert_eq!(id_of(&cache.get(&id).unwrap()), id));
}

pub fn shuffled(count: usize, seed: u64) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    order
}

pub fn until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::yield_now();
    }
}

/// Holds loaders up until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<GateState>, Condvar)>);

#[derive(Default)]
struct GateState {
    open: bool,
    arrivals: usize,
}

impl Gate {
    pub fn pass(&self) {
        self.change(|state| state.arrivals += 1);
        self.wait(|state| state.open);
    }

    pub fn open(&self) {
        self.change(|state| state.open = true);
    }

    pub fn await_arrivals(&self, count: usize) {
        self.wait(|state| state.arrivals >= count);
    }

    /// [`load`], through this gate for the ids that are `slow`.
    pub fn loader<F: Fn(usize) -> bool>(&self, slow: F) -> impl Fn(&usize) -> Result<Tensor<u32>> + use<F> {
        let gate = self.clone();
        move |id| {
            if slow(*id) {
                gate.pass();
            }
            load(id)
        }
    }

    fn change(&self, change: impl FnOnce(&mut GateState)) {
        change(&mut self.0.0.lock().unwrap());
        self.0.1.notify_all();
    }

    fn wait(&self, condition: impl Fn(&GateState) -> bool) {
        drop(self.0.1.wait_while(self.0.0.lock().unwrap(), |state| !condition(state)).unwrap());
    }
}
