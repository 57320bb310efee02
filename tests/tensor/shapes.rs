//! Constructors, and the shapes that they and the views refuse.

use crate::strict::Strict;
use crate::{for_each_element, message, pattern};
use std::panic::{AssertUnwindSafe, catch_unwind};
use tensorheap::Error;
use tensorheap::tensor::{Element, MAX_RANK, Tensor};

#[test]
fn every_constructor_gives_its_values_aligned_in_dirty_memory() {
    fn check<T: Element>() {
        let memory = Strict::default();
        for shape in [&[][..], &[0], &[3, 0, 2], &[67], &[2, 3, 1, 2, 2, 3], &[1; MAX_RANK]] {
            let values: Vec<T> = (0..shape.iter().product()).map(pattern).collect();
            let made = [
                (Tensor::zeros_in(shape, &memory), vec![T::default(); values.len()]),
                (Tensor::full_in(shape, pattern(1), &memory), vec![pattern(1); values.len()]),
                (Tensor::from_fn_in(shape, pattern, &memory), values.clone()),
                (Tensor::from_slice_in(shape, &values, &memory), values),
            ];
            for (tensor, expected) in made {
                assert_eq!((tensor.shape(), tensor.as_slice().unwrap()), (shape, &expected[..]));
                assert_eq!(tensor.memory_info().alignment_bytes, 64);
            }
        }
    }
    for_each_element!(check);
}

#[test]
fn an_overflowing_shape_is_an_error_that_shows_it() {
    for shape in [&[usize::MAX, 2][..], &[1 << 31, 1 << 31], &[0, usize::MAX, usize::MAX]] {
        let outcomes = [
            Tensor::<f32>::try_zeros(shape),
            Tensor::try_from_slice(shape, &[]),
            Tensor::zeros(&[0]).reshape(shape),
            Tensor::zeros(&[]).broadcast(shape),
        ];
        for outcome in outcomes {
            assert!(message(outcome).contains(&format!("{shape:?} overflows")));
        }
    }
    assert!(message(Tensor::<u8>::zeros(&[1; MAX_RANK]).unsqueeze(0)).contains("no room"));
}

#[test]
fn a_mismatch_shows_both_shapes() {
    let mut tensor = Tensor::<f32>::zeros(&[2, 3]);
    assert_eq!(message(Tensor::try_from_slice(&[2, 3], &[1])), "shape [2, 3] needs 6 elements, found 1");
    assert_eq!(message(tensor.reshape(&[4])), "cannot reshape [2, 3] to [4]");
    assert_eq!(message(tensor.broadcast(&[2, 4])), "cannot broadcast [2, 3] to [2, 4]");
    assert_eq!(message(tensor.add(&Tensor::<f32>::zeros(&[3, 2]))), "expected shape [2, 3], found [3, 2]");
    assert!(
        message(tensor.transpose(0, 1).unwrap().reshape(&[6])).contains("[3, 2] with strides [1, 3] to [6]")
    );
}

#[test]
fn extreme_indices_are_errors_and_extreme_steps_take_one_element() {
    let tensor = Tensor::from_fn(&[3, 2], |index| index as u8);
    assert!(tensor.select(0, usize::MAX).is_err() && tensor.slice(0, ..=usize::MAX, 1).is_err());
    assert!(tensor.split_at(0, 4).is_err() && tensor.permute(&[0, usize::MAX]).is_err());
    assert_eq!(tensor.slice(0, .., isize::MIN).unwrap().as_slice().unwrap(), [4, 5]);
    assert_eq!(tensor.split(0, usize::MAX).unwrap().len(), 1);
    assert_eq!((tensor.get(&[usize::MAX, 0]), tensor.get(&[0])), (None, None));
}

#[test]
fn exhausted_memory_is_an_error() {
    #[cfg(target_pointer_width = "64")]
    assert!(matches!(Tensor::<f64>::try_zeros(&[1 << 58]), Err(Error::OutOfMemory(_))));
    let memory = Strict::default();
    let tensor = Tensor::full_in(&[4], 1u8, &memory);
    memory.exhaust(true);
    assert_eq!(message(tensor.cast::<f32>()), "out of memory: 16 bytes requested");
    let mut shared = tensor.clone();
    assert!(shared.unshare().is_err());
    assert_eq!(shared, tensor);
}

#[test]
fn a_tensor_that_is_not_written_whole_never_exists() {
    let memory = Strict::default();
    let short = Tensor::try_build_in(&[2, 2], |writer| writer.write(&[1]), &memory);
    assert_eq!(message(short), "3 elements of shape [2, 2] were not written");
    assert!(Tensor::try_build_in(&[2], |writer| writer.write_iter(0..), &memory).is_err());
    assert!(matches!(Tensor::<u8, _>::try_build_in(&[2], |_| Err(Error::Cycle), &memory), Err(Error::Cycle)));
    let panics = || Tensor::from_fn_in(&[4], |index| [1, 2][index], &memory);
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!((memory.allocations(), memory.live_blocks()), (4, 0));
}
