//! Micro-batches add up to the whole batch.

use tensorheap_candle::Mean;

use super::*;
use transformer::Transformer;

/// Adds a micro-batch whose gradient for `weight` is `gradient`.
fn add(rig: &Rig, mean: &mut Mean, weight: &Var, gradient: f64, share: f64) -> Result<()> {
    let mut tape = rig.trainer.tape()?;
    let loss = tape.block(weight.as_tensor(), move |weight| weight * gradient)?;
    mean.add(tape, &loss, share)
}

fn scalars(count: usize, dtype: DType) -> Vec<Var> {
    (0..count).map(|_| Var::ones((), dtype, CPU).unwrap()).collect()
}

#[test]
fn uneven_parts_give_the_gradient_of_the_whole() -> Result<()> {
    let (model, ids) = (Transformer::new(2, 16, DType::F64)?, transformer::ids(7, 8)?);
    let rig = Rig::new(&model.variables);
    let mut mean = rig.trainer.mean()?;
    for (start, len) in [(0, 1), (1, 4), (5, 2)] {
        let mut pass = Pass(Some(rig.trainer.tape()?));
        let loss = model.loss(&mut pass, &ids.narrow(0, start, len)?)?;
        rig.squeeze_once();
        mean.add(pass.0.unwrap(), &loss, len as f64)?;
    }
    assert_same(&model.variables, &mean.finish()?, &model.loss(&mut Pass(None), &ids)?.backward()?, 1e-5);
    Ok(())
}

#[test]
fn the_mean_of_one_gradient_is_that_gradient_at_any_weight() -> Result<()> {
    let weights = scalars(1, DType::F32);
    let rig = Rig::new(&weights);
    for share in [f64::MIN_POSITIVE, 3.0, f64::MAX] {
        let mut mean = rig.trainer.mean()?;
        add(&rig, &mut mean, &weights[0], 0.1, share)?;
        assert_eq!(mean.finish()?.get(&weights[0]).unwrap().to_scalar::<f32>()?, 0.1);
    }
    Ok(())
}

#[test]
fn narrow_gradients_are_summed_wide() -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let weights = scalars(1, dtype);
        let rig = Rig::new(&weights);
        let mut mean = rig.trainer.mean()?;
        (0..3000).try_for_each(|index| add(&rig, &mut mean, &weights[0], [1.0, 3.0][index / 1500], 1.0))?;
        let gradient = mean.finish()?.remove(&weights[0]).unwrap();
        assert_eq!((gradient.dtype(), values(&gradient)), (dtype, vec![2.0]));
    }
    Ok(())
}

#[test]
fn a_variable_that_a_micro_batch_misses_counts_as_zero_there() -> Result<()> {
    let weights = scalars(2, DType::F32);
    let rig = Rig::new(&weights);
    let mut mean = rig.trainer.mean()?;
    add(&rig, &mut mean, &weights[0], 8.0, 1.0)?;
    add(&rig, &mut mean, &weights[1], 8.0, 3.0)?;
    let gradients = mean.finish()?;
    assert_eq!([0, 1].map(|index| values(gradients.get(&weights[index]).unwrap())[0]), [2.0, 6.0]);
    Ok(())
}

#[test]
fn a_refused_or_weightless_micro_batch_changes_nothing() -> Result<()> {
    let weights = scalars(1, DType::F32);
    let rig = Rig::new(&weights);
    assert_fails(rig.trainer.mean()?.finish(), "above zero");
    let mut mean = rig.trainer.mean()?;
    add(&rig, &mut mean, &weights[0], 5.0, 2.0)?;
    for share in [-1.0, f64::NAN, f64::INFINITY] {
        assert_fails(add(&rig, &mut mean, &weights[0], 1.0, share), "finite and not negative");
    }
    assert_fails(add(&Rig::new(&weights), &mut mean, &weights[0], 1.0, 1.0), "different trainers");
    add(&rig, &mut mean, &weights[0], f64::NAN, 0.0)?;
    assert_eq!(values(mean.finish()?.get(&weights[0]).unwrap()), [5.0]);
    Ok(())
}

#[test]
fn a_micro_batch_that_fails_halfway_spoils_the_mean() -> Result<()> {
    let weights = matrices(1, 16);
    let rig = Rig::new(&weights);
    let (mut mean, mut tape) = (rig.trainer.mean()?, rig.trainer.tape()?);
    let noisy = tape.block(weights[0].as_tensor(), |weight| candle_nn::ops::dropout(weight, 0.5))?;
    rig.squeeze();
    assert_fails(mean.add(tape, &(noisy * &*weights[0])?, 1.0), "did not repeat");
    assert_fails(add(&rig, &mut mean, &weights[0], 1.0, 1.0), "start the step again");
    assert_fails(mean.finish(), "start the step again");
    Ok(())
}
