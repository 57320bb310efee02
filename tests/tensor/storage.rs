//! Sharing, vectors, and optimising. `Strict` fails any test that frees wrongly or leaks.

use crate::strict::Strict;
use crate::{for_each_element, message, pattern};
use tensorheap::allocator_api2::vec::Vec;
use tensorheap::arena::Aligned;
use tensorheap::tensor::{AnyTensor, Device, Element, Tensor};

#[test]
fn an_unshared_tensor_is_one_allocation_and_all_its_views_one_more() {
    let memory = Strict::default();
    let tensor = Tensor::<f32, _>::zeros_in(&[4, 4], &memory);
    assert_eq!((tensor.view().transpose(0, 1).unwrap().len(), memory.allocations()), (16, 1));
    let rows: std::vec::Vec<_> = tensor.split(0, 1).unwrap().collect();
    drop(tensor);
    assert_eq!((rows[3].sum(), memory.allocations()), (0.0, 2));
}

#[test]
fn no_write_reaches_another_owner() {
    let original = Tensor::full(&[2, 2], 1.0f32);
    let mut row = original.select(0, 0).unwrap();
    let ones = Tensor::full(&[2], 1.0f32);
    assert!(message(row.fill(2.0)).contains("shares its storage"));
    assert!(row.scale(2.0).is_err() && row.add(&ones).is_err() && row.copy_from(&ones).is_err());
    assert!(row.view_mut().is_err() && row.as_mut_slice().is_err());
    row.unshare().unwrap().scale(5.0).unwrap();
    assert_eq!((original.sum(), row.sum()), (4.0, 10.0));
}

#[test]
fn a_broadcast_is_not_writable_even_when_unique() {
    let mut wide = Tensor::full(&[1], 1u8).broadcast(&[3]).unwrap();
    assert!(wide.is_unique() && message(wide.view_mut()).contains("is a broadcast"));
    wide.unshare().unwrap().as_mut_slice().unwrap()[0] = 5;
    assert_eq!(wide.sum(), 7);
}

#[test]
fn the_first_clones_may_race() {
    for _ in 0..200 {
        let tensor = Tensor::full_in(&[8], 1u8, Strict::default());
        let clones = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(|| tensor.clone())).map(|t| t.join().unwrap())
        });
        assert_eq!(tensor.memory().live_blocks(), 2);
        drop(clones);
        assert!(tensor.is_unique());
    }
}

#[test]
fn pieces_of_a_mutable_view_are_written_from_threads() {
    let mut tensor = Tensor::<u8>::zeros(&[2, 5]);
    std::thread::scope(|scope| {
        for (mut piece, value) in tensor.view_mut().unwrap().split(1, 2).unwrap().zip(1..) {
            scope.spawn(move || piece.fill(value));
        }
    });
    assert_eq!(tensor.as_slice().unwrap(), [1, 1, 2, 2, 3, 1, 1, 2, 2, 3]);
}

#[test]
fn a_vector_keeps_its_block_and_capacity_there_and_back() {
    fn check<T: Element>() {
        let mut values = Vec::with_capacity_in(10, Strict::default());
        values.extend((0..6).map(pattern::<T>));
        let address = values.as_ptr();
        let refused = Tensor::from_vec(&[7], values).unwrap_err();
        let tensor = Tensor::from_vec(&[2, 3], refused.value).unwrap();
        assert_eq!(
            (tensor.clone().get(&[1, 1]), tensor.storage_bytes()),
            (Some(pattern(4)), 10 * size_of::<T>())
        );
        let values = tensor.into_vec().unwrap();
        assert_eq!((values.as_ptr(), values.len(), values.capacity()), (address, 6, 10));
        drop(Tensor::from_vec(&[6], values));
    }
    for_each_element!(check);
}

#[test]
fn aligned_storage_is_never_freed_at_the_elements_alignment() {
    let aligned = Tensor::full_in(&[5], 1.5f32, Aligned::new(Strict::default()));
    let address = aligned.as_slice().unwrap().as_ptr();
    let mut values = aligned.into_vec().unwrap();
    assert_eq!(values.as_ptr(), address);
    values.push(2.0);

    assert_eq!(Tensor::full_in(&[5], 1.5f32, Strict::default()).into_vec().unwrap(), [1.5; 5]);
    assert!(Tensor::<f32, _>::zeros_in(&[0], Strict::default()).into_vec().unwrap().is_empty());
    drop(Tensor::from_vec(&[0], Vec::<f32, _>::new_in(Strict::default())));
}

#[test]
fn what_cannot_become_a_vector_is_handed_back() {
    let make = || Tensor::from_fn_in(&[2, 2], |index| index as u16, Strict::default());
    let (kept, starved) = (make(), make());
    starved.memory().exhaust(true);
    let views = [make().transpose(0, 1).unwrap(), make().select(0, 1).unwrap()];
    for tensor in views.into_iter().chain([kept.clone(), starved]) {
        let sum = tensor.sum();
        assert_eq!(tensor.into_vec().unwrap_err().value.sum(), sum);
    }
}

#[test]
fn stds_vector_is_taken_over() {
    let values = vec![1.0f64, 2.0];
    let address = values.as_ptr();
    assert_eq!(Tensor::from_std_vec(&[2], values).unwrap().as_slice().unwrap().as_ptr(), address);
}

#[test]
fn optimising_keeps_the_logical_order_of_every_dtype_and_layout() {
    fn check<T: Element>() {
        let whole = Tensor::from_fn_in(&[6, 70], pattern::<T>, Strict::default());
        let mut misaligned = Vec::with_capacity_in(420, whole.memory().clone());
        misaligned.extend(whole.iter());
        let layouts = [
            whole.transpose(0, 1),
            whole.slice(1, 1.., 3),
            whole.slice(0, .., -1),
            whole.slice(0, ..1, 1),
            whole.slice(0, ..0, 1),
            whole.broadcast(&[2, 6, 70]),
            Tensor::from_vec(&[420], misaligned).map_err(Into::into),
        ];
        for view in layouts.map(Result::unwrap) {
            let best = AnyTensor::from(view.clone()).optimize().downcast::<T>().unwrap();
            assert!(view.can_optimize() && !best.can_optimize());
            assert!(best.shape() == view.shape() && best.as_slice().unwrap().iter().copied().eq(view.iter()));
            assert_eq!(best.storage_bytes(), view.len() * size_of::<T>());
        }
        assert!(whole.try_optimize(0).unwrap().shares_storage_with(&whole));
    }
    for_each_element!(check);
}

#[test]
fn the_limit_on_optimising_is_inclusive() {
    let turned = Tensor::<f32>::zeros(&[2, 3]).transpose(0, 1).unwrap();
    assert!(turned.try_optimize(24).is_ok());
    assert_eq!(message(turned.try_optimize(23)), "out of memory: 24 bytes requested, 23 allowed");
}

#[test]
fn memory_information_is_that_of_the_view() {
    let view = Tensor::<u16>::zeros(&[4, 8]).slice(1, 4.., 2).unwrap().broadcast(&[5, 4, 2]).unwrap();
    let info = view.memory_info();
    assert_eq!((info.elements, info.element_bytes, info.logical_bytes, info.storage_bytes), (40, 2, 80, 64));
    assert_eq!((info.contiguous, info.alignment_bytes, info.device), (false, 8, Device::Host));
}
