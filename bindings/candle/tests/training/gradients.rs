//! Gradients are those of plain candle, whether graphs are kept or recomputed.

use std::cell::{Cell, RefCell};

use candle_nn::{BatchNorm, LayerNorm, Module, ModuleT};
use tensorheap_candle::{dropout, is_replay, next_seed};

use super::*;
use transformer::Transformer;

const EXACT: f64 = 0.0;
const ROUNDING: f64 = 1e-5;

fn chain<'a>(pass: &mut Pass<'a>, weights: &'a [Var], x: &Tensor) -> Result<Tensor> {
    let mut x = x.clone();
    for weight in weights {
        x = pass.block(&x, |x| x + x.matmul(weight)?.tanh()?)?;
    }
    Ok(x)
}

#[test]
fn a_transformer_with_tied_embeddings_masks_and_dropout() {
    for dtype in [DType::F32, DType::F64, DType::F16] {
        let mut model = Transformer::new(3, 16, dtype).unwrap();
        model.dropout = 0.1;
        let ids = transformer::ids(2, 8).unwrap();
        // Only the tied matrix's sum is in another order.
        let (tied, rest): (Vec<_>, Vec<_>) =
            model.variables.iter().cloned().partition(|v| v.dims() == [256, 16]);
        Rig::new(&rest).assert_plain(EXACT, |pass| model.loss(pass, &ids));
        let tolerance = if dtype == DType::F16 { 4e-3 } else { ROUNDING };
        Rig::new(&tied).assert_plain(tolerance, |pass| model.loss(pass, &ids));
    }
}

#[test]
fn bf16_where_candle_computes_in_it() {
    let wide = |tensor: &Tensor| tensor.to_dtype(DType::F32);
    let narrow = |dims| Var::from_tensor(&random(dims).to_dtype(DType::BF16).unwrap()).unwrap();
    let (weights, x) = ([narrow(&[8, 8]), narrow(&[8, 8])], narrow(&[8, 8]).detach());
    Rig::new(&weights).assert_plain(EXACT, |pass| {
        let x = pass.block(&x, |x| dropout(&(x * &*weights[0])?.silu()?, 0.25))?;
        pass.block(&x, |x| wide(x)?.matmul(&wide(&weights[1])?)?.to_dtype(DType::BF16))
            .and_then(|y| y.sum_all())
    });
}

#[test]
fn adapters_on_frozen_weights_and_a_frozen_input() {
    let (frozen, x) = ([random(&[8, 8]), random(&[8, 8]), random(&[8, 8])], random(&[4, 8]));
    let adapters = matrices(4, 8);
    Rig::with(TrainerOptions::new().frozen(frozen.clone()), &adapters).assert_plain(EXACT, |pass| {
        let mut x = pass.block(&x, |x| x.matmul(&frozen[2]))?;
        assert!(!x.track_op());
        for (base, pair) in frozen.iter().zip(adapters.chunks(2)) {
            x = pass.block(&x, |x| x.matmul(base)? + x.matmul(&pair[0])?.matmul(&pair[1])?)?;
        }
        x.sqr()?.sum_all()
    });
}

#[test]
fn one_weight_in_every_block_and_outside_them() {
    let (weights, x) = (vec![variable(&[8, 8]); 5], random(&[4, 8]));
    let loss = |x: Tensor| x.matmul(&weights[0].t()?)?.sqr()?.mean_all();
    Rig::new(&weights).assert_plain(ROUNDING, |pass| loss(chain(pass, &weights, &x.matmul(&weights[0])?)?));
}

#[test]
fn several_inputs_and_outputs_of_every_kind() {
    let (weights, x) = (matrices(3, 8), random(&[8, 8]));
    let mask = x.ge(0.0).unwrap();
    Rig::new(&weights).assert_plain(ROUNDING, |pass| {
        let (a, [view, _unused], best, passed) =
            pass.block(&(x.clone(), Some(mask.clone())), |(x, mask)| {
                let y = x.matmul(&weights[0])?;
                Ok((y.tanh()?, [y.t()?.narrow(0, 2, 3)?, y.exp()?], y.argmax_keepdim(1)?, mask.clone()))
            })?;
        let (same, twice, weight) = pass.block(&vec![a.clone(), a, passed.unwrap()], |inputs| {
            let y = inputs[2].where_cond(&inputs[0].matmul(&weights[1])?, &inputs[1])?;
            Ok((inputs[0].clone(), [y.clone(), y], weights[2].as_tensor().clone()))
        })?;
        let all = ((same * &twice[0])? + twice[1].matmul(&weight)?)?;
        all.gather(&best, 1)?.sum_all()? + view.sqr()?.sum_all()?
    });
}

#[test]
fn a_view_stays_a_view_so_that_a_frozen_layer_norm_keeps_its_backward_pass() {
    let views: [fn(&Tensor) -> Result<Tensor>; 8] = [
        |y| y.t(),
        |y| y.permute((2, 0, 1)),
        |y| y.narrow(1, 2, 1),
        |y| y.narrow(2, 1, 4)?.narrow(1, 1, 3)?.transpose(0, 1),
        |y| y.flatten_to(1)?.narrow(1, 3, 1)?.squeeze(1),
        |y| y.narrow(1, 0, 1)?.broadcast_as(y.shape()),
        |y| y.broadcast_left(2),
        |y| Tensor::cat(&[y.t()?, y.t()?], 2),
    ];
    let (weights, x) = ([variable(&[3, 5, 8])], random(&[3, 5, 8]));
    for view in views {
        let width = *view(&x).unwrap().dims().last().unwrap();
        let norm = LayerNorm::new(random(&[width]), random(&[width]), 1e-5);
        Rig::new(&weights).assert_plain(EXACT, |pass| {
            let y = pass.block(&x, |x| view(&(x * &*weights[0])?))?;
            pass.block(&y, |y| y + norm.forward(y)?)?.sqr()?.sum_all()
        });
    }
}

#[test]
fn skip_connections_between_blocks() {
    let (weights, x) = (matrices(6, 8), random(&[4, 8]));
    Rig::new(&weights).assert_plain(ROUNDING, |pass| {
        let (mut x, mut skips) = (x.clone(), Vec::new());
        for weight in &weights[..3] {
            x = (&x + pass.block(&x, |x| x.matmul(weight)?.tanh())?)?;
            skips.push(x.clone());
        }
        for weight in &weights[3..] {
            x = pass.block(&(x, skips.pop().unwrap()), |(x, skip)| x.matmul(weight)? * skip)?;
        }
        x.sum_all()
    });
}

#[test]
fn trained_tensors_that_a_block_captures_or_leaks() {
    let (weights, x) = (matrices(3, 8), random(&[8, 8]));
    let side_loss = RefCell::new(None);
    Rig::new(&weights).assert_plain(ROUNDING, |pass| {
        let (derived, earlier) = (weights[0].sqr()?, chain(pass, &weights[1..2], &x)?);
        let (weights, side_loss) = (&weights, &side_loss);
        let y = pass.block(&x, move |x| {
            let hidden = x.matmul(&derived)?.matmul(&weights[2])?;
            side_loss.replace(Some(hidden.sqr()?.sum_all()?));
            hidden * &earlier
        })?;
        y.sum_all()? + side_loss.take().unwrap()
    });
}

#[test]
fn variables_that_the_trainer_was_not_told_of_get_gradients_and_frozen_ones_none() {
    let (weights, input) = (matrices(2, 8), variable(&[4, 8]));
    let rig = Rig::with(TrainerOptions::new().frozen([weights[1].as_tensor().clone()]), &weights[..1]);
    let ours = rig.gradients(true, |pass| chain(pass, &weights, &input)?.sum_all()).unwrap();
    let plain = chain(&mut Pass(None), &weights, &input).unwrap().sum_all().unwrap().backward().unwrap();
    assert_same(&[input, weights[0].clone()], &ours, &plain, EXACT);
    assert_eq!(ours.get_ids().count(), 2);
}

#[test]
fn no_blocks_at_all_and_a_block_that_the_loss_ignores() {
    let (weights, x) = (matrices(1, 8), random(&[4, 8]));
    let (rig, loss) = (Rig::new(&weights), || x.matmul(&weights[0])?.sqr());
    let plain = loss().unwrap().backward().unwrap();
    assert_same(&weights, &rig.gradients(true, |_| loss()).unwrap(), &plain, EXACT);
    let ours = rig.gradients(true, |pass| chain(pass, &weights, &x).and_then(|_| loss())).unwrap();
    assert_same(&weights, &ours, &plain, EXACT);
    assert_eq!(rig.trainer.stats().recomputations, 0);
}

#[test]
fn empty_tensors_and_nan_repeat_themselves() {
    let weights = matrices(1, 4);
    let x = Tensor::full(f32::NAN, (4, 4), CPU).unwrap();
    let gradients = Rig::new(&weights).gradients(true, |pass| {
        pass.block(&x, |x| Ok((x.matmul(&weights[0])?, weights[0].narrow(0, 0, 0)?)))?.0.sum_all()
    });
    assert!(values(gradients.unwrap().get(&weights[0]).unwrap()).iter().all(|value| value.is_nan()));
}

#[test]
fn recomputing_leaves_the_generator_where_it_was_and_says_that_it_is_a_replay() {
    let (weights, x, runs) = (matrices(1, 8), random(&[8, 8]), Cell::new([0, 0]));
    let seeds = [false, true].map(|squeeze| {
        set_seed(5);
        let block = |x: &Tensor| {
            runs.update(|[first, again]| if is_replay() { [first, again + 1] } else { [first + 1, again] });
            dropout(&x.matmul(&weights[0])?, 0.5)
        };
        Rig::new(&weights).gradients(squeeze, |pass| dropout(&pass.block(&x, block)?, 0.5)).unwrap();
        next_seed()
    });
    assert_eq!((seeds[0], runs.get(), is_replay()), (seeds[1], [2, 1], false));
}

#[test]
fn dropout_drops_its_share_anew_each_time() {
    let ones = Tensor::ones(100_000, DType::F32, CPU).unwrap();
    set_seed(0);
    let [first, second] = [(); 2].map(|()| values(&dropout(&ones, 0.75).unwrap()));
    assert_ne!(first, second);
    assert!(first.iter().all(|&value| value == 0.0 || value == 4.0));
    assert!((first.iter().sum::<f64>() / 1e5 - 1.0).abs() < 0.02);
    for probability in [-0.1, 1.0, f32::NAN] {
        assert_fails(dropout(&ones, probability), "probability");
    }
}

#[test]
fn running_statistics_are_updated_once_and_not_by_a_failed_step() {
    let (scale, shift, x) = (variable(&[8]), variable(&[8]), random(&[16, 8]));
    let new_norm = || {
        let running = [Var::zeros(8, DType::F32, CPU).unwrap(), Var::ones(8, DType::F32, CPU).unwrap()];
        let [mean, variance, scale, shift] =
            [&running[0], &running[1], &scale, &shift].map(|v| v.as_tensor().clone());
        (BatchNorm::new(8, mean, variance, scale, shift, 1e-5).unwrap(), running)
    };
    let ((norm, running), (plain, expected)) = (new_norm(), new_norm());
    plain.forward_t(&x, true).unwrap();
    let all = [scale.clone(), shift.clone(), running[0].clone(), running[1].clone()];
    let rig = Rig::with(TrainerOptions::new().buffers(running.clone()), &all);
    let assert_updated_once =
        || assert_eq!(running.each_ref().map(|v| values(v)), expected.each_ref().map(|v| values(v)));

    rig.gradients(true, |pass| pass.block(&x, |x| norm.forward_t(x, true))).unwrap();
    assert_eq!(rig.trainer.stats().recomputations, 1);
    assert_updated_once();

    let noisy = |x: &Tensor| candle_nn::ops::dropout(&norm.forward_t(x, true)?, 0.5);
    assert_fails(rig.gradients(true, |pass| pass.block(&x, noisy)), "did not repeat");
    assert_updated_once();

    let (mut abandoned, mut tape) = (rig.trainer.mean().unwrap(), rig.trainer.tape().unwrap());
    let loss = tape.block(&x, |x| norm.forward_t(x, true)).unwrap();
    abandoned.add(tape, &loss, 1.0).unwrap();
    drop(abandoned);
    assert_updated_once();
}
