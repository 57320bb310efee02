//! What would give a wrong gradient gives an error.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_nn::{LayerNorm, Module, ops};
use tensorheap_candle::is_replay;

use super::*;

#[test]
fn candles_own_dropout() {
    let (weights, x) = (matrices(1, 16), random(&[16, 16]));
    let (rig, block) = (Rig::new(&weights), |x: &Tensor| ops::dropout(&x.matmul(&weights[0])?, 0.5));
    assert!(rig.gradients(false, |pass| pass.block(&x, block)).is_ok());
    assert_fails(rig.gradients(true, |pass| pass.block(&x, block)), "block 0 did not repeat itself");
}

#[test]
fn randomness_that_a_new_adapter_hides_from_the_output() {
    let (weights, x) =
        ([variable(&[16, 4]), Var::zeros((4, 16), DType::F32, CPU).unwrap()], random(&[16, 16]));
    let block = |x: &Tensor| x + ops::dropout(x, 0.5)?.matmul(&weights[0])?.matmul(&weights[1])?;
    assert_fails(Rig::new(&weights).gradients(true, |pass| pass.block(&x, block)), "did not repeat");
}

#[test]
fn one_sample_of_a_batch_that_a_new_adapter_hides_from_the_output() {
    let (weights, x) =
        ([variable(&[16, 4]), Var::zeros((4, 16), DType::F32, CPU).unwrap()], random(&[32, 64, 16]));
    for skipped in 0..32 {
        let block = |x: &Tensor| {
            let keep = (0..32).map(|sample| f32::from(sample != skipped || is_replay()));
            let branch = x.broadcast_mul(&Tensor::from_iter(keep, CPU)?.reshape((32, 1, 1))?)?;
            x + branch.broadcast_matmul(&weights[0])?.broadcast_matmul(&weights[1])?
        };
        assert_fails(Rig::new(&weights).gradients(true, |pass| pass.block(&x, block)), "did not repeat");
    }
}

#[test]
fn a_block_that_changes_one_element_or_its_shape() {
    let weights = matrices(1, 64);
    for (rows, corner) in [(64, 2.0), (63, 1.0)] {
        let shape = Cell::new((64, 1f32));
        let block = |x: &Tensor| {
            let (rows, corner) = shape.replace((rows, corner));
            let factors = x.slice_assign(&[0..1, 0..1], &Tensor::new(&[[corner]], CPU)?)?;
            (factors * &*weights[0])?.narrow(0, 0, rows)
        };
        let ones = weights[0].ones_like().unwrap();
        assert_fails(Rig::new(&weights).gradients(true, |pass| pass.block(&ones, block)), "did not repeat");
    }
}

#[test]
fn a_weight_that_changes_before_the_backward_pass() {
    let (weights, x) = (matrices(1, 8), random(&[4, 8]));
    let outcome = Rig::new(&weights).gradients(true, |pass| {
        let y = pass.block(&x, |x| x.matmul(&weights[0]))?;
        weights[0].set(&random(&[8, 8]))?;
        Ok(y)
    });
    assert_fails(outcome, "did not repeat");
}

#[test]
fn a_variable_that_is_made_inside_a_block() {
    let (weights, x) = (matrices(1, 8), random(&[4, 8]));
    let block = |x: &Tensor| Var::from_tensor(x)?.matmul(&weights[0]);
    assert_fails(Rig::new(&weights).gradients(true, |pass| pass.block(&x, block)), "did not repeat");
}

#[test]
fn a_layer_norm_that_cuts_the_graph() {
    let (weights, x) = ([variable(&[8]), variable(&[8]), variable(&[8, 8])], random(&[4, 8]));
    let norm = LayerNorm::new(weights[0].as_tensor().clone(), weights[1].as_tensor().clone(), 1e-5);
    let block = |x: &Tensor| x + norm.forward(x)?.matmul(&weights[2])?;
    let outcome = Rig::new(&weights).gradients(false, |pass| pass.block(&x, block));
    assert_fails(outcome, "2 of 3 trained variables got no gradient; their shapes are [[8]]");
    let lenient = Rig::with(TrainerOptions::new().allow_unused(true), &weights);
    assert_eq!(lenient.gradients(false, |pass| pass.block(&x, block)).unwrap().get_ids().count(), 1);
}

#[test]
fn a_backward_pass_other_than_the_tapes() {
    let (weights, x) = (matrices(1, 8), random(&[4, 8]));
    let (rig, block) = (Rig::new(&weights), |x: &Tensor| x.matmul(&weights[0]));
    let mut tape = rig.trainer.tape().unwrap();
    let state = tape.block(&x, block).unwrap();
    assert_fails(state.backward(), "call `tape.backward(&loss)`");
    tape.backward(&state).unwrap();
    assert_fails(rig.gradients(false, |pass| pass.block(&state, block)), "`detach` what you carry");
    assert!(rig.gradients(false, |pass| pass.block(&state.detach(), block)).is_ok());
}

#[test]
fn a_block_that_fails_or_panics_leaves_all_usable() {
    let (weights, x) = (matrices(1, 8), random(&[4, 8]));
    let rig = Rig::new(&weights);
    let idle_bytes = rig.budget.stats().live_bytes;
    let panics = |x: &Tensor| if is_replay() { panic!("planted") } else { x.matmul(&weights[0]) };
    assert!(catch_unwind(AssertUnwindSafe(|| rig.gradients(true, |pass| pass.block(&x, panics)))).is_err());
    assert_eq!((rig.budget.stats().live_bytes, is_replay()), (idle_bytes, false));
    rig.assert_plain(0.0, |pass| {
        assert_fails(pass.block(&x, |x| x.matmul(x)), "shape mismatch");
        pass.block(&x, |x| x.matmul(&weights[0]))
    });
}
