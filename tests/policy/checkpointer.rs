use tensorheap::TensorHeap;
use tensorheap::arena::{Budget, Budgeted};
use tensorheap::policy::Checkpointer;
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::bytes;

/// A full checkpointer of 100 bytes, with "a" the staler half.
fn halves() -> Result<Checkpointer> {
    let checkpoints = Checkpointer::new(100);
    checkpoints.store("a", bytes(50), 1.0)?;
    checkpoints.store("b", bytes(50), 1.0)?;
    Ok(checkpoints)
}

fn resident<const N: usize>(checkpoints: &Checkpointer, names: [&str; N]) -> [bool; N] {
    names.map(|name| checkpoints.is_resident(name))
}

#[test]
fn values_of_any_dtype_are_read_back() -> Result<()> {
    let checkpoints = Checkpointer::new(100);
    checkpoints.store("mask", Tensor::full(&[2], true), 0.0)?;
    checkpoints.store("x", Tensor::full(&[2, 3], 1.5f32), 0.0)?;
    assert_eq!(checkpoints.get("mask").ok(), Some(Tensor::full(&[2], true)));
    assert!(matches!(checkpoints.get::<i32>("x"), Err(Error::WrongDType(_))));
    assert!(checkpoints.get::<f32>("x")?.fill(0.0).is_err(), "a stored value can be changed");
    assert_eq!((checkpoints.stats().checkpoints, checkpoints.stats().utilization()), (2, 0.26));
    assert!(checkpoints.remove("x") && !checkpoints.remove("x"));
    assert!(matches!(checkpoints.get::<f32>("x"), Err(Error::NotFound(_))));
    Ok(())
}

#[test]
fn an_oversized_value_is_refused_with_nothing_evicted() -> Result<()> {
    let checkpoints = halves()?;
    for name in ["c", "a"] {
        assert!(matches!(checkpoints.store(name, bytes(101), 1.0), Err(Error::OutOfMemory(_))));
    }
    assert_eq!(resident(&checkpoints, ["a", "b", "c"]), [true, true, false]);
    Ok(())
}

#[test]
fn a_value_that_cannot_fit_beside_the_pins_evicts_nothing() -> Result<()> {
    let checkpoints = halves()?;
    checkpoints.pin("a")?;
    assert!(
        checkpoints.store("c", bytes(51), 1.0).is_err() && checkpoints.store("b", bytes(51), 1.0).is_err()
    );
    assert_eq!(resident(&checkpoints, ["a", "b"]), [true, true]);
    Ok(())
}

#[test]
fn a_cost_that_is_no_number_is_an_error() -> Result<()> {
    let checkpoints = halves()?;
    for cost in [f64::NAN, f64::INFINITY, -1.0] {
        assert!(matches!(checkpoints.store("c", bytes(1), cost), Err(Error::InvalidArgument(_))));
        assert!(matches!(
            checkpoints.compute("c", &[], cost, |_| Ok(bytes(1))),
            Err(Error::InvalidArgument(_))
        ));
    }
    assert_eq!(checkpoints.stats().evictions, 0);
    Ok(())
}

#[test]
fn a_zero_budget_holds_only_empty_values() -> Result<()> {
    let checkpoints = Checkpointer::new(0);
    checkpoints.store("empty", bytes(0), 1.0)?;
    assert!(checkpoints.store("a", bytes(1), 1.0).is_err() && checkpoints.contains("empty"));
    assert_eq!(checkpoints.stats().utilization(), 0.0);
    Ok(())
}

#[test]
fn replacing_a_name_evicts_no_bystander() -> Result<()> {
    let checkpoints = halves()?;
    for pinned in [false, true] {
        if pinned {
            checkpoints.pin("b")?;
        }
        checkpoints.store("b", Tensor::full(&[50], 7u8), 1.0)?;
        assert_eq!((checkpoints.get::<u8>("b")?.sum(), checkpoints.stats().evictions), (350, 0));
    }
    assert!(checkpoints.is_resident("a") && checkpoints.unpin("b"));
    Ok(())
}

#[test]
fn a_failed_replacement_keeps_the_old_value() -> Result<()> {
    let checkpoints = halves()?;
    let _in_use = checkpoints.get::<u8>("a")?;
    assert!(checkpoints.store("b", bytes(60), 1.0).is_err());
    assert_eq!(checkpoints.get::<u8>("b")?.len(), 50);
    Ok(())
}

#[test]
fn an_evicted_value_with_no_recipe_says_so() -> Result<()> {
    let checkpoints = halves()?;
    checkpoints.store("c", bytes(50), 1.0)?;
    assert!(matches!(checkpoints.get::<u8>("a"), Err(Error::Evicted(name)) if name == "a"));
    assert!(matches!(checkpoints.pin("a"), Err(Error::Evicted(_))));
    assert!(matches!(checkpoints.compute("d", &["a"], 1.0, |_| Ok(bytes(0))), Err(Error::Evicted(_))));
    assert!(!checkpoints.contains("a"));
    Ok(())
}

#[test]
fn values_in_use_or_pinned_are_not_evicted() -> Result<()> {
    let checkpoints = halves()?;
    let view = checkpoints.get::<u8>("a")?.slice(0, ..1, 1)?;
    checkpoints.pin("b")?;
    assert!(checkpoints.store("c", bytes(1), 1.0).is_err());
    drop(view);
    checkpoints.store("c", bytes(1), 1.0)?;
    assert_eq!(resident(&checkpoints, ["a", "b", "c"]), [false, true, true]);
    Ok(())
}

#[test]
fn views_of_one_storage_count_once_and_go_together() -> Result<()> {
    let checkpoints = Checkpointer::new(100);
    checkpoints.compute("whole", &[], 1.0, |_| Ok(Tensor::from_fn(&[80], |i| i as u8)))?;
    checkpoints.compute("tail", &["whole"], 0.0, |run| run.input::<u8>(0)?.slice(0, 79.., 1))?;
    assert_eq!(checkpoints.stats().resident_bytes, 80);
    checkpoints.pin("whole")?;
    assert!(checkpoints.store("other", bytes(80), 1.0).is_err() && checkpoints.is_resident("tail"));
    checkpoints.unpin("whole");
    checkpoints.store("other", bytes(80), 1.0)?;
    assert_eq!(checkpoints.get::<u8>("tail")?.as_slice()?, [79]);
    Ok(())
}

#[test]
fn eviction_weighs_cost_size_and_staleness() -> Result<()> {
    let evicted = |values: [(usize, f64); 2], touch_first: bool| -> Result<[bool; 2]> {
        let checkpoints = Checkpointer::new(values[0].0 + values[1].0);
        checkpoints.store("first", bytes(values[0].0), values[0].1)?;
        checkpoints.store("second", bytes(values[1].0), values[1].1)?;
        if touch_first {
            checkpoints.get::<u8>("first")?;
        }
        checkpoints.store("third", bytes(1), 1.0)?;
        Ok(resident(&checkpoints, ["first", "second"]).map(|resident| !resident))
    };
    assert_eq!(evicted([(10, 1.0), (10, 1.0)], false)?, [true, false]);
    assert_eq!(evicted([(10, 1.0), (10, 1.0)], true)?, [false, true]);
    assert_eq!(evicted([(10, 9.0), (10, 1.0)], false)?, [false, true]);
    assert_eq!(evicted([(10, 1.0), (90, 1.0)], false)?, [false, true]);
    Ok(())
}

#[test]
fn eviction_spares_a_value_whose_input_is_gone() -> Result<()> {
    let checkpoints = Checkpointer::new(20);
    checkpoints.compute("dear", &[], 100.0, |_| Ok(bytes(10)))?;
    checkpoints.compute("after dear", &["dear"], 1.0, |_| Ok(bytes(10)))?;
    checkpoints.remove("dear");
    assert_eq!(checkpoints.stats().resident_bytes, 10, "a removed value is freed at once");
    checkpoints.compute("alone", &[], 2.0, |_| Ok(bytes(10)))?;
    checkpoints.store("more", bytes(10), 1.0)?;
    assert_eq!(resident(&checkpoints, ["after dear", "alone"]), [true, false]);
    Ok(())
}

#[test]
#[cfg(feature = "files")]
fn a_mapped_tensor_that_was_fetched_twice_can_be_evicted() -> Result<()> {
    let header = r#"{"x":{"dtype":"U8","shape":[50],"data_offsets":[0,50]}}"#;
    let content = [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &[0; 50]].concat();
    let file = tensorheap::tensor::files::Safetensors::from_bytes(content)?;
    let checkpoints = Checkpointer::new(100);
    checkpoints.store("a", file.get("x")?, 1.0)?;
    checkpoints.store("b", file.get("x")?, 1.0)?;
    checkpoints.store("c", bytes(100), 1.0)?;
    assert_eq!(resident(&checkpoints, ["a", "b", "c"]), [false, false, true]);
    Ok(())
}

#[test]
fn a_replacement_needs_no_room_where_both_values_count_already() -> Result<()> {
    let parent = Budget::new(120);
    let memory = Budgeted::new(TensorHeap, parent.clone());
    let checkpoints = Checkpointer::with_budget(parent.child(100));
    checkpoints.store("x", Tensor::<u8, _>::try_zeros_in(&[40], memory.clone())?, 1.0)?;
    checkpoints.store("x", Tensor::<u8, _>::try_zeros_in(&[80], memory)?, 1.0)?;
    assert_eq!(parent.stats().live_bytes, 80);
    Ok(())
}

#[test]
fn a_replacement_never_loses_the_old_value_to_another_thread() -> Result<()> {
    let budget = Budget::new(100);
    let checkpoints = Checkpointer::with_budget(budget.clone());
    checkpoints.store("x", bytes(60), 1.0)?;
    checkpoints.pin("x")?;
    std::thread::scope(|scope| {
        let stores = scope.spawn(|| {
            for len in (60..70).cycle().take(5000) {
                assert!(checkpoints.store("x", bytes(len), 1.0).is_ok() && checkpoints.is_resident("x"));
            }
        });
        while !stores.is_finished() {
            assert!(budget.charge(50).is_err());
        }
    });
    Ok(())
}

#[test]
fn values_are_lost_only_if_that_is_enough_in_every_budget() -> Result<()> {
    let whole = Budget::new(100);
    let parts = [whole.child(60), whole.child(60)];
    let [left, right] = parts.clone().map(Checkpointer::with_budget);
    left.store("x", bytes(30), 1.0)?;
    right.store("x", bytes(30), 1.0)?;
    let mut weights = whole.charge(40)?;
    right.pin("x")?;
    // Losing the left one would satisfy its own budget, but not the whole.
    assert!(parts[0].charge(40).is_err() && weights.resize(71).is_err() && left.is_resident("x"));
    right.unpin("x");
    weights.resize(100)?;
    assert!(!left.contains("x") && !right.contains("x"));
    Ok(())
}
