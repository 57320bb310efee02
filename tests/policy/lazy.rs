use std::sync::{Arc, Barrier, OnceLock};
use std::thread;

use tensorheap::policy::{Lazy, Manager};
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::{Counter, bytes};

#[test]
fn many_threads_share_one_computation() {
    let (runs, start) = (Counter::default(), Barrier::new(8));
    let counter = runs.clone();
    let lazy = Lazy::new(move || Tensor::try_full(&[], counter.tick() as u64));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                start.wait();
                assert_eq!(lazy.get().unwrap().sum(), 0);
            });
        }
    });
    lazy.clear();
    assert!(!lazy.is_computed());
    assert_eq!((lazy.get().unwrap().sum(), runs.count()), (1, 2));
}

#[test]
fn an_error_or_a_panic_is_retried() {
    let runs = Counter::default();
    let lazy = Lazy::new(move || match runs.tick() {
        0 => Err(Error::other("not now")),
        1 => panic!("never"),
        _ => Ok(bytes(1)),
    });
    assert!(matches!(lazy.get(), Err(Error::Other(_))));
    assert!(matches!(lazy.get(), Err(Error::Panicked(_))));
    assert!(!lazy.is_computed() && lazy.get().is_ok() && lazy.is_computed());
}

#[test]
fn asking_for_itself_is_an_error() {
    static SELFISH: OnceLock<Lazy<u8>> = OnceLock::new();
    let lazy = SELFISH.get_or_init(|| Lazy::new(|| SELFISH.get().unwrap().get()));
    assert!(matches!(lazy.get(), Err(Error::Cycle)));
}

#[test]
fn is_computed_and_clear_do_not_wait_for_a_computation() {
    let gate = Arc::new(Barrier::new(2));
    let inside = gate.clone();
    let lazy = Lazy::new(move || {
        inside.wait();
        inside.wait();
        Ok(bytes(1))
    });
    thread::scope(|scope| {
        scope.spawn(|| lazy.get().unwrap());
        gate.wait();
        assert!(!lazy.is_computed());
        lazy.clear();
        gate.wait();
    });
    assert!(!lazy.is_computed(), "a result from before the clearing was kept");
}

#[test]
fn cheap_values_are_dropped_before_expensive_ones() -> Result<()> {
    let manager = Manager::new(30);
    let values = [5.0, 1.0, 9.0].map(|cost| manager.lazy(cost, || Ok(bytes(10))).unwrap());
    values.iter().try_for_each(|value| value.get().map(drop))?;
    let mut held = Vec::new();
    for expected in [[true, false, true], [false, false, true], [false, false, false]] {
        held.push(manager.pool().get::<u8>(&[10])?);
        assert_eq!(values.each_ref().map(Lazy::is_computed), expected);
    }
    assert!(matches!(values[0].get(), Err(Error::OutOfMemory(_))));
    held.clear();
    assert!(values[0].get().is_ok());
    Ok(())
}

#[test]
fn a_value_in_use_stays_and_a_dropped_one_counts_no_more() -> Result<()> {
    let manager = Manager::new(20);
    let [cheap, dear] = [1.0, 9.0].map(|cost| manager.lazy(cost, || Ok(bytes(10))).unwrap());
    let in_use = cheap.get()?;
    dear.get()?;
    drop(manager.pool().get::<u8>(&[10])?.keep());
    assert!(cheap.is_computed() && !dear.is_computed());
    drop((in_use, cheap));
    assert_eq!((manager.stats().lazy_bytes, manager.stats().live_bytes), (0, 0));
    assert!(manager.lazy(f64::NAN, || Ok(bytes(1))).is_err());
    Ok(())
}
