//! Chains of views, against ndarray.

use crate::oracle::check;
use proptest::collection::vec;
use proptest::prelude::*;
use tensorheap::tensor::{Tensor, View};

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn of_any_rank(shape in vec(prop_oneof![1 => Just(0usize), 30 => 1..5usize], 0..8), steps in vec(any::<[u8; 4]>(), 0..8)) {
        check(&shape, &steps);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn across_several_tiles(rows in 60..140usize, columns in 60..140usize, steps in vec(any::<[u8; 4]>(), 0..3)) {
        check(&[rows, columns], &[&[[1, 0, 1, 0]], &steps[..]].concat());
    }
}

#[test]
fn ndarray_views_point_at_the_same_memory() {
    let tensor = Tensor::from_fn(&[3, 4], |index| index as f32);
    let array = tensor.as_array::<ndarray::Ix2>().unwrap();
    assert_eq!(array.as_ptr(), tensor.as_slice().unwrap().as_ptr());
    assert_eq!(View::try_from(array).unwrap().as_slice().unwrap().as_ptr(), array.as_ptr());
    assert_eq!(crate::message(tensor.as_array::<ndarray::Ix3>()), "expected 3 axes, found shape [3, 4]");
}

#[test]
fn an_overlapping_ndarray_view_is_read_rightly() {
    use ndarray::ShapeBuilder;
    let windows = ndarray::ArrayView::from_shape((3, 2).strides((1, 1)), &[1u8, 2, 3, 4]).unwrap();
    let view = View::try_from(windows).unwrap();
    assert_eq!((view.to_tensor().unwrap().as_slice().unwrap(), view.sum()), (&[1, 2, 2, 3, 3, 4][..], 15));
}
