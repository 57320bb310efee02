use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use tensorheap::policy::{Checkpointer, Run};
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::{Counter, bytes};

fn successor(run: &Run<'_>) -> Result<Tensor<u64>> {
    Tensor::try_full(&[], run.input::<u64>(0)?.sum() + 1)
}

/// The values "0" to "`len`", each made from the one before, with room for `room` of them.
fn chain(len: u64, room: usize) -> Result<Checkpointer> {
    let checkpoints = Checkpointer::new(8 * room);
    checkpoints.store("0", Tensor::full(&[], 0u64), 1.0)?;
    for link in 1..=len {
        checkpoints.compute(&link.to_string(), &[&(link - 1).to_string()], 1.0, successor)?;
    }
    Ok(checkpoints)
}

/// Evicts all that fits in `room_bytes`.
fn flush(checkpoints: &Checkpointer, room_bytes: usize) -> Result<()> {
    checkpoints.store("flush", bytes(room_bytes), 1.0)?;
    checkpoints.remove("flush");
    Ok(())
}

#[test]
fn a_chain_of_100_000_is_recomputed_and_forgotten_without_recursion() -> Result<()> {
    let checkpoints = chain(100_000, 3)?;
    flush(&checkpoints, 16)?;
    assert_eq!(checkpoints.get::<u64>("100000")?.sum(), 100_000);
    let stats = checkpoints.stats();
    assert_eq!((stats.recomputations, stats.recompute_cost), (100_000, 100_000.0));
    // The last removal lets go of the whole chain.
    (0..=100_000).for_each(|link| assert!(checkpoints.remove(&link.to_string())));
    assert_eq!(checkpoints.stats().resident_bytes, 0);
    Ok(())
}

#[test]
fn a_backward_pass_in_square_root_memory_recomputes_about_once() -> Result<()> {
    let checkpoints = chain(2_500, 150)?;
    for link in (0..=2_500u64).rev() {
        assert_eq!(checkpoints.get::<u64>(&link.to_string())?.sum(), link);
        checkpoints.remove(&link.to_string());
    }
    assert!(checkpoints.stats().recomputations < 3_750, "{checkpoints:?}");
    Ok(())
}

#[test]
fn a_ladder_of_removed_values_is_recomputed_once_each() -> Result<()> {
    let checkpoints = Checkpointer::new(80);
    let name = |side: &str, rung: u32| format!("{side}{rung}");
    for side in ["left", "right"] {
        checkpoints.compute(&name(side, 0), &[], 1.0, |_| Tensor::try_full(&[], 0u64))?;
    }
    for rung in 1..=40 {
        let below = [name("left", rung - 1), name("right", rung - 1)];
        for side in ["left", "right"] {
            checkpoints.compute(&name(side, rung), &[&below[0], &below[1]], 1.0, successor)?;
        }
        below.iter().for_each(|name| assert!(checkpoints.remove(name)));
    }
    flush(&checkpoints, 80)?;
    assert_eq!(checkpoints.get::<u64>("left40")?.sum(), 40);
    assert_eq!(checkpoints.stats().recomputations, 81);
    Ok(())
}

#[test]
fn dropout_is_bit_identical_when_recomputed() -> Result<()> {
    let checkpoints = Checkpointer::new(1024);
    let dropout = |run: &Run<'_>| {
        let mut rng = fastrand::Rng::with_seed(run.seed());
        Tensor::try_from_fn(&[256], |_| if rng.bool() { rng.f32() } else { 0.0 })
    };
    let first = checkpoints.compute("first", &[], 1.0, dropout)?.to_contiguous()?;
    assert_ne!(checkpoints.compute("second", &[], 1.0, dropout)?, first);
    assert_eq!((checkpoints.get::<f32>("first")?, checkpoints.stats().recomputations), (first, 1));
    Ok(())
}

#[test]
fn three_steps_count_three_batches() -> Result<()> {
    let (checkpoints, batches) = (Checkpointer::new(10), Counter::default());
    for _ in 0..3 {
        let batches = batches.clone();
        checkpoints.compute("normalised", &[], 1.0, move |run| {
            if !run.is_replay() {
                batches.tick();
            }
            Ok(bytes(10))
        })?;
        flush(&checkpoints, 10)?;
        checkpoints.get::<u8>("normalised")?;
    }
    assert_eq!((batches.count(), checkpoints.stats().recomputations), (3, 3));
    Ok(())
}

#[test]
fn a_recipe_keeps_the_input_that_it_was_stored_with() -> Result<()> {
    let checkpoints = chain(1, 4)?;
    checkpoints.store("0", Tensor::full(&[], 50u64), 1e9)?;
    checkpoints.compute("1", &["1"], 1.0, successor)?;
    flush(&checkpoints, 16)?;
    assert_eq!((checkpoints.get::<u64>("1")?.sum(), checkpoints.stats().recomputations), (2, 2));
    checkpoints.remove("1");
    assert_eq!(checkpoints.stats().resident_bytes, 8, "only the new input is left");
    Ok(())
}

#[test]
fn a_replay_that_fails_or_panics_can_be_tried_again() -> Result<()> {
    let (checkpoints, runs) = (chain(1, 3)?, Counter::default());
    checkpoints.compute("2", &["1"], 1.0, move |run| match runs.tick() {
        1 => Err(Error::other("not now")),
        2 => panic!("never"),
        _ => successor(run),
    })?;
    checkpoints.compute("3", &["2"], 1.0, successor)?;
    flush(&checkpoints, 16)?;
    assert!(matches!(checkpoints.get::<u64>("3"), Err(Error::Other(_))));
    assert!(matches!(checkpoints.get::<u64>("3"), Err(Error::Panicked(message)) if message == "never"));
    flush(&checkpoints, 16).expect("nothing stays locked");
    assert_eq!(checkpoints.get::<u64>("3")?.sum(), 3);
    Ok(())
}

#[test]
fn a_first_run_that_panics_stores_nothing() -> Result<()> {
    let checkpoints = chain(1, 2)?;
    assert!(matches!(checkpoints.compute::<u8>("1", &["1"], 1.0, |_| panic!()), Err(Error::Panicked(_))));
    flush(&checkpoints, 8)?;
    assert_eq!(checkpoints.get::<u64>("1")?.sum(), 1);
    Ok(())
}

#[test]
fn a_recipe_that_asks_for_itself_gets_an_error() -> Result<()> {
    let checkpoints = Arc::new(Checkpointer::new(10));
    let inner = Arc::downgrade(&checkpoints);
    checkpoints.compute("x", &[], 1.0, move |run| match run.is_replay() {
        true => inner.upgrade().unwrap().get("x"),
        false => Ok(bytes(10)),
    })?;
    flush(&checkpoints, 10)?;
    assert!(matches!(checkpoints.get::<u8>("x"), Err(Error::Cycle)));
    Ok(())
}

#[test]
fn a_value_removed_during_its_replay_is_still_delivered() -> Result<()> {
    let checkpoints = chain(1, 3)?;
    let once = Mutex::new(Some(checkpoints.clone()));
    checkpoints.compute("2", &["1"], 1.0, move |run| {
        once.lock().unwrap().take_if(|_| run.is_replay()).inspect(Checkpointer::clear);
        successor(run)
    })?;
    flush(&checkpoints, 16)?;
    assert_eq!((checkpoints.get::<u64>("2")?.sum(), checkpoints.stats().resident_bytes), (2, 0));
    Ok(())
}

#[test]
fn a_stalled_replay_does_not_pin_the_chain_that_another_thread_brings_back() -> Result<()> {
    let (checkpoints, runs, gate) = (chain(0, 6)?, Counter::default(), Arc::new(Barrier::new(2)));
    let inside = gate.clone();
    checkpoints.compute("1", &["0"], 1.0, move |run| {
        if runs.tick() == 1 {
            inside.wait();
            inside.wait();
        }
        successor(run)
    })?;
    for link in 2..=20 {
        checkpoints.compute(&link.to_string(), &[&(link - 1).to_string()], 1.0, successor)?;
    }
    flush(&checkpoints, 40)?;
    let last = || checkpoints.get::<u64>("20").map(|value| value.sum()).ok();
    thread::scope(|scope| {
        let stalled = scope.spawn(last);
        gate.wait();
        let overtaking = last();
        gate.wait();
        assert_eq!([stalled.join().unwrap(), overtaking], [Some(20); 2]);
    });
    Ok(())
}

#[test]
fn a_replay_that_comes_back_empty_does_not_break_eviction() -> Result<()> {
    let checkpoints = Checkpointer::new(100);
    checkpoints.compute("fickle", &[], 0.0, |run| Ok(bytes(if run.is_replay() { 0 } else { 100 })))?;
    checkpoints.store("a", bytes(100), 1.0)?;
    assert!(checkpoints.get::<u8>("fickle")?.is_empty());
    checkpoints.store("b", bytes(100), 1.0)?;
    assert!(!checkpoints.contains("a"));
    Ok(())
}

#[test]
fn a_recipe_runs_while_its_thread_is_torn_down() -> Result<()> {
    struct Farewell(Checkpointer);

    impl Drop for Farewell {
        fn drop(&mut self) {
            self.0.compute("last", &["1"], 1.0, successor).unwrap();
        }
    }

    thread_local! {
        static FAREWELL: std::cell::OnceCell<Farewell> = const { std::cell::OnceCell::new() };
    }

    let checkpoints = chain(0, 3)?;
    let theirs = checkpoints.clone();
    let work = move || {
        // First, so that it is dropped after whatever the recipe leaves in the thread.
        FAREWELL.with(|farewell| _ = farewell.set(Farewell(theirs.clone())));
        theirs.compute("1", &["0"], 1.0, successor)
    };
    thread::spawn(work).join().unwrap()?;
    assert_eq!(checkpoints.get::<u64>("last")?.sum(), 2);
    Ok(())
}
