//! What the budget decides.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensorheap_candle::is_replay;

use super::*;
use transformer::Transformer;

fn step(model: &Transformer, trainer: &Trainer, ids: &Tensor) -> Result<GradStore> {
    let mut pass = Pass(Some(trainer.tape()?));
    let loss = model.loss(&mut pass, ids)?;
    pass.0.unwrap().backward(&loss)
}

/// The smallest budget for a model's steps, and how many blocks its second step recomputed.
fn two_steps(model: &Transformer, budget: &Budget) -> Result<(usize, u64)> {
    let (trainer, ids) = (Trainer::new(budget, model.variables.clone())?, transformer::ids(4, 32)?);
    step(model, &trainer, &ids)?;
    let first = trainer.stats().recomputations;
    step(model, &trainer, &ids)?;
    Ok((trainer.stats().needed_bytes, trainer.stats().recomputations - first))
}

#[test]
fn more_room_means_less_recomputing_down_to_none() -> Result<()> {
    let (model, unlimited) = (Transformer::new(8, 32, DType::F32)?, Budget::unlimited());
    let (least, _) = two_steps(&model, &unlimited)?;
    let most = unlimited.stats().peak_bytes;
    let limits = [least, least * 5 / 4, least * 7 / 4, most];
    let counts = limits.map(|limit| two_steps(&model, &Budget::new(limit)).unwrap().1);
    assert!(counts.is_sorted_by(|a, b| a > b) && counts[3] == 0, "{counts:?}");
    assert_eq!(unlimited.stats().live_bytes, 0);
    Ok(())
}

#[test]
fn the_smallest_budget_is_enough_and_a_byte_less_is_refused() -> Result<()> {
    let model = Transformer::new(3, 32, DType::F32)?;
    let weights = || model.variables.iter().map(|variable| values(variable)).collect::<Vec<_>>();
    let (before, (least, _)) = (weights(), two_steps(&model, &Budget::unlimited())?);
    assert_eq!(two_steps(&model, &Budget::new(least))?.0, least);

    let short = Budget::new(least - 1);
    let message = two_steps(&model, &short).unwrap_err().to_string();
    let figure =
        message.strip_prefix("the step needs a budget of at least ").unwrap().split(' ').next().unwrap();
    assert!((0.0..0.01).contains(&(figure.parse::<f64>().unwrap() - least as f64 / MIB as f64)), "{message}");
    for part in ["for weights", "for gradients", "for the optimizer", "for differentiating block"] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!((weights(), short.stats().live_bytes), (before, 0));
    Ok(())
}

#[test]
fn after_a_refusal_a_smaller_batch_goes_through() -> Result<()> {
    let model = Transformer::new(3, 32, DType::F32)?;
    let limit = two_steps(&model, &Budget::unlimited())?.0;
    let (trainer, ids) =
        (Trainer::new(&Budget::new(limit), model.variables.clone())?, transformer::ids(2, 32)?);
    for batch in [6, 64] {
        assert_fails(step(&model, &trainer, &transformer::ids(batch, 32)?), "needs a budget of at least");
        assert!(trainer.stats().needed_bytes > limit);
        let plain = model.loss(&mut Pass(None), &ids)?.backward()?;
        assert_same(&model.variables, &step(&model, &trainer, &ids)?, &plain, 1e-5);
    }
    Ok(())
}

#[test]
fn weights_gradients_and_the_optimizer_count_from_the_start() {
    let weights = [variable(&[MIB / 4]), variable(&[MIB / 4])];
    let options = TrainerOptions::new().frozen([random(&[MIB / 4]), weights[0].detach()]);
    assert_fails(
        options.build(&Budget::new(MIB), weights),
        "at least 23.00 MiB, not 1.00 MiB: 3.00 MiB for weights, 2.00 MiB for gradients, 18.00 MiB for the optimizer",
    );
}

#[test]
fn an_outer_budget_or_another_holder_limits_the_step_too() -> Result<()> {
    let model = Transformer::new(3, 32, DType::F32)?;
    let least = two_steps(&model, &Budget::unlimited())?.0;
    let whole = Budget::new(least);
    assert!(two_steps(&model, &whole.child(usize::MAX))?.1 > 0);
    let _other = whole.charge(least / 10).unwrap();
    assert_fails(two_steps(&model, &whole), "the shared budget has no room");
    Ok(())
}

#[test]
fn the_graph_that_is_cheapest_for_its_bytes_goes_first() -> Result<()> {
    let weights = [variable(&[256, 256]), variable(&[64, 256]), variable(&[256, 256, 1, 1])];
    let (x, replayed) = (random(&[64, 256]), RefCell::new(Vec::new()));
    let rig = Rig::new(&weights);
    let note = |name| replayed.borrow_mut().extend(is_replay().then_some(name));
    rig.gradients(false, |pass| {
        let x = pass.block(&x, |x| x.matmul(&weights[0]).inspect(|_| note("product")))?;
        let x = pass.block(&x, |x| (x * &*weights[1]).inspect(|_| note("elementwise")))?;
        let image = x.reshape((1, 256, 8, 8))?;
        let y = pass.block(&image, |x| x.conv2d(&weights[2], 0, 1, 1, 1).inspect(|_| note("convolution")));
        assert!(rig.squeeze_once());
        y
    })?;
    assert_eq!(replayed.take(), ["elementwise"]);
    Ok(())
}

#[test]
fn a_captured_result_counts_as_outside_its_block() -> Result<()> {
    let weights = [variable(&[MIB / 4])];
    let options = TrainerOptions::new().optimizer(tensorheap_candle::OptimizerMemory::SGD);
    let trainer = options.build(&Budget::new(8 * MIB), weights.clone())?;
    let (captured, mut tape) = (weights[0].exp()?, trainer.tape()?);
    let loss = tape.block(&None::<Tensor>, |_| captured.sum_all())?;
    assert_fails(tape.backward(&loss), "1.01 MiB for tensors outside blocks");
    Ok(())
}

#[test]
fn another_thread_may_drop_graphs_at_any_time() -> Result<()> {
    let (model, ids) = (Transformer::new(4, 16, DType::F32)?, transformer::ids(2, 8)?);
    let (rig, done) = (Rig::new(&model.variables), AtomicBool::new(false));
    let expected = step(&model, &rig.trainer, &ids)?;
    // The other thread's charges may take the room that a step needs, which is refused and not miscomputed.
    let outcomes = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                rig.squeeze_once();
                std::thread::sleep(std::time::Duration::from_micros(50));
            }
        });
        let mut outcomes = Vec::new();
        while rig.trainer.stats().recomputations < 100 && outcomes.len() < 10_000 {
            outcomes.push(step(&model, &rig.trainer, &ids));
        }
        done.store(true, Relaxed);
        outcomes
    });
    assert!(rig.trainer.stats().recomputations >= 100 && outcomes.iter().any(Result::is_ok));
    for outcome in outcomes {
        match outcome {
            Ok(gradients) => assert_same(&model.variables, &gradients, &expected, 0.0),
            refused => assert_fails(refused, "the shared budget has no room"),
        }
    }
    Ok(())
}
