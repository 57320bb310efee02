use tensorheap::allocator_api2::vec::Vec;
use tensorheap::arena::Scratch;
use tensorheap::tensor::Tensor;

use crate::counting::allocator_calls;

fn step(scratch: &Scratch) {
    let mut layers = Vec::new_in(scratch);
    let mut widths = hashbrown::HashMap::with_hasher_in(std::hash::RandomState::new(), scratch);
    for width in 1..60 {
        let mut layer = Tensor::<f32, _>::zeros_in(&[2, 1, width, 1, 3], scratch);
        assert!(layer.memory_info().alignment_bytes >= 64);
        assert_eq!(layer.sum(), 0.0);
        layer.fill(1.0).unwrap();
        layers.push(layer.transpose(0, 4).unwrap().to_contiguous().unwrap());
        widths.insert(width, layer);
    }
    assert!(layers.iter().zip(1..).all(|(layer, width)| layer.sum() == widths[&width].len() as f64));
}

#[test]
fn steps_after_the_first_make_no_allocation() {
    let mut scratch = Scratch::new();
    let mut calls_of = |steps| {
        let calls = allocator_calls(|| {
            for _ in 0..steps {
                step(&scratch);
                scratch.reset();
            }
        });
        (calls, scratch.stats().capacity_bytes)
    };
    let (warming, capacity) = calls_of(1);
    assert!(warming > 0);
    assert_eq!(calls_of(3), (0, capacity));
}

#[test]
fn the_reference_count_lives_in_the_arena() {
    let scratch = Scratch::try_with_capacity(4096).unwrap();
    let tensor = Tensor::<u8, _>::zeros_in(&[64], &scratch);
    let free = scratch.stats().free_bytes;
    let _other = tensor.clone();
    assert!(scratch.stats().free_bytes < free);
}

#[test]
fn a_vector_stays_aligned_and_whole_as_it_grows_and_shrinks() {
    let scratch = Scratch::new();
    let mut values = Vec::new_in(&scratch);
    for len in (1..300u16).chain((1..300).rev().step_by(37)) {
        values.truncate(usize::from(len - 1));
        values.shrink_to_fit();
        values.push(len - 1);
        assert_eq!(values.as_ptr().addr() % 64, 0);
        assert!(values.iter().copied().eq(0..len));
    }
}

#[test]
fn an_impossible_capacity_is_an_error() {
    assert!(Scratch::try_with_capacity(usize::MAX).is_err());
}
