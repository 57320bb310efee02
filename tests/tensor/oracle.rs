//! Applies a chain of views to a tensor and to an ndarray array, and compares all that can be seen.
//!
//! The property tests and the fuzz target `views` share it.

use ndarray::{ArrayD, ArrayViewD, ArrayViewMutD, Axis, IxDyn, Slice};
use tensorheap::tensor::{Tensor, View, ViewMut};

/// Larger results are not looked at, to keep each case quick.
const MAX_ELEMENTS: usize = 20_000;

/// A view's kind and its arguments. Any bytes are a step, and most are valid ones.
pub type Step = [u8; 4];

#[derive(Debug)]
enum Op {
    Reshape(Vec<usize>),
    Transpose(usize, usize),
    Permute(Vec<usize>),
    Slice(usize, usize, usize, isize),
    Select(usize, usize),
    Split(usize, usize, usize),
    Squeeze(usize),
    Unsqueeze(usize),
    Broadcast(Vec<usize>),
}

fn decode([kind, a, b, c]: Step, shape: &[usize]) -> Op {
    // The highest bytes pick something just out of range.
    let pick = |byte: u8, count: usize| if byte >= 250 { count } else { usize::from(byte) % count.max(1) };
    let (rank, axis) = (shape.len(), pick(a, shape.len()));
    let len = shape.get(axis).copied().unwrap_or(1);
    let mut changed = shape.to_vec();
    match kind % 10 {
        0 => {
            // Merge some axes, and cut the result at one of its divisors.
            let merged = axis..(axis + 1 + usize::from(b % 3)).min(rank);
            let total: usize = shape[merged.clone()].iter().product();
            let divisor = (1..=pick(c, total) + 1).rfind(|&divisor| total.is_multiple_of(divisor)).unwrap();
            changed.splice(merged, [divisor, total / divisor + usize::from(b >= 250)]);
            Op::Reshape(changed)
        }
        1 => Op::Transpose(axis, pick(b, rank)),
        2 => Op::Permute((0..rank).map(|i| (i * (1 + usize::from(b % 3)) + axis) % rank).collect()),
        3 | 4 => {
            let steps = [1, -1, 2, -2, 3, -3, isize::MAX, 0];
            Op::Slice(axis, pick(b, len / 3 + 1), len + 1 - pick(c, len / 3 + 1), steps[pick(kind, 7)])
        }
        5 => Op::Select(axis, pick(b, len)),
        6 => Op::Split(axis, len.saturating_sub(pick(b, len)), pick(c, 2)),
        7 => Op::Squeeze(shape.iter().rposition(|&len| len == 1).unwrap_or(axis)),
        8 => Op::Unsqueeze(pick(a, rank + 2)),
        _ => {
            changed.iter_mut().filter(|len| **len == 1 || c >= 250).for_each(|len| *len = usize::from(b % 4));
            changed.splice(..0, (a % 2 == 0).then_some(2));
            Op::Broadcast(changed)
        }
    }
}

/// Applies `$op` to any of our types. `$broadcast` stands in for the one that a mutable view lacks.
macro_rules! ours {
    ($x:expr, $op:expr, $shape:pat => $broadcast:expr) => {
        match *$op {
            Op::Reshape(ref shape) => $x.reshape(shape).ok(),
            Op::Transpose(first, second) => $x.transpose(first, second).ok(),
            Op::Permute(ref order) => $x.permute(order).ok(),
            Op::Slice(axis, start, end, step) => $x.slice(axis, start..end.wrapping_sub(1), step).ok(),
            Op::Select(axis, index) => $x.select(axis, index).ok(),
            Op::Split(axis, size, piece) => $x.split(axis, size).ok().and_then(|mut all| all.nth(piece)),
            Op::Squeeze(axis) => $x.squeeze(axis).ok(),
            Op::Unsqueeze(axis) => $x.unsqueeze(axis).ok(),
            Op::Broadcast(ref shape) => {
                let $shape = shape;
                $broadcast
            }
        }
    };
}

/// What ndarray makes of `op`: `None` where that is invalid. A reshape may copy.
fn theirs(mut array: ArrayD<i32>, op: &Op) -> Option<ArrayD<i32>> {
    let (rank, shape) = (array.ndim(), array.shape().to_vec());
    let len = |axis: usize| shape.get(axis).copied();
    match *op {
        Op::Reshape(ref shape) => array.to_shape(&shape[..]).ok().map(|array| array.into_owned()),
        Op::Transpose(first, second) => (first.max(second) < rank).then(|| {
            array.swap_axes(first, second);
            array
        }),
        Op::Permute(ref order) => {
            (0..rank).all(|axis| order.contains(&axis)).then(|| array.permuted_axes(&order[..]))
        }
        Op::Slice(axis, start, end, step) => (start < end && end - 1 <= len(axis)? && step != 0).then(|| {
            let slice = Slice::new(start as isize, Some(end as isize - 1), step.min(MAX_ELEMENTS as isize));
            array.slice_axis_move(Axis(axis), slice)
        }),
        Op::Select(axis, index) => (index < len(axis)?).then(|| array.index_axis_move(Axis(axis), index)),
        Op::Split(axis, size, piece) => (axis < rank && size > 0)
            .then(|| array.axis_chunks_iter(Axis(axis), size).nth(piece).map(|piece| piece.to_owned()))?,
        Op::Squeeze(axis) => (len(axis)? == 1).then(|| array.remove_axis(Axis(axis))),
        Op::Unsqueeze(axis) => (axis <= rank).then(|| array.insert_axis(Axis(axis))),
        Op::Broadcast(ref shape) => array.broadcast(&shape[..]).map(|array| array.to_owned()),
    }
}

/// Whether any strides at all give `positions`, which is when a reshape needs no copy.
fn is_strided(positions: &ArrayD<i32>) -> bool {
    (0..positions.ndim()).all(|axis| {
        let gaps: Vec<_> = positions
            .lanes(Axis(axis))
            .into_iter()
            .flat_map(|lane| (1..lane.len()).map(move |at| lane[at] - lane[at - 1]))
            .collect();
        gaps.iter().all(|&gap| gap == gaps[0])
    })
}

/// Each element's value is its position in the storage.
pub fn check(shape: &[usize], steps: &[Step]) {
    let len = shape.iter().product::<usize>();
    if shape.iter().map(|&len| len.max(1)).product::<usize>() > MAX_ELEMENTS {
        return;
    }
    let original = Tensor::from_fn(shape, |index| index as i32);
    let mut array = ArrayD::from_shape_vec(IxDyn(shape), (0..len as i32).collect()).unwrap();
    let (mut tensor, mut applied) = (original.clone(), Vec::new());
    for &step in steps {
        let op = decode(step, tensor.shape());
        let expected = theirs(array.clone(), &op).filter(is_strided);
        let size = |shape: &[usize]| shape.iter().map(|&len| len.max(1)).product::<usize>();
        if expected.as_ref().is_some_and(|array| size(array.shape()) > MAX_ELEMENTS || array.ndim() > 12) {
            continue;
        }
        let next = ours!(tensor, &op, shape => tensor.broadcast(shape).ok());
        assert_eq!(next.is_some(), expected.is_some(), "{op:?} of {tensor:?}");
        if let (Some(next), Some(expected)) = (next, expected) {
            assert!(len == 0 || next.shares_storage_with(&original));
            (tensor, array) = (next, expected);
            applied.push(op);
        }
    }
    check_reading(&tensor, &array);
    let mut written = original.to_contiguous().unwrap();
    let view = applied.iter().try_fold(written.view_mut().unwrap(), |view, op| ours!(view, op, _ => None));
    if let Some(view) = view {
        write(view, &tensor);
        let mut expected: Vec<_> = (0..len as i32).collect();
        array.iter().for_each(|&position| expected[position as usize] = 10 * position + 1);
        assert_eq!(written.as_slice().unwrap(), expected);
    } else {
        assert!(applied.iter().any(|op| matches!(op, Op::Broadcast(_))));
    }
}

fn check_reading(tensor: &Tensor<i32>, array: &ArrayD<i32>) {
    let values: Vec<_> = array.iter().copied().collect();
    assert_eq!(tensor.shape(), array.shape());
    assert_eq!(tensor.iter().collect::<Vec<_>>(), values);
    assert_eq!(tensor.sum(), values.iter().map(|&value| i64::from(value)).sum::<i64>());
    assert_eq!(tensor.is_contiguous(), values.windows(2).all(|pair| pair[1] == pair[0] + 1));
    assert_eq!(tensor.get(&vec![0; tensor.rank()]), values.first().copied());

    let optimized = tensor.optimize();
    assert!(!optimized.can_optimize());
    assert_eq!(optimized.as_slice().unwrap(), values);
    assert!(tensor.cast::<f64>().unwrap().iter().eq(values.iter().map(|&value| f64::from(value))));

    let exported: ArrayViewD<'_, i32> = tensor.as_array().unwrap();
    assert_eq!(exported, *array);
    assert_eq!(View::try_from(exported).unwrap(), tensor.view());
    assert_eq!(View::try_from(array.view()).unwrap(), tensor.view());
}

/// Turns each element `x` of `view`, whose values are those of `same`, into `10 * x + 1`.
fn write(view: ViewMut<'_, i32>, same: &Tensor<i32>) {
    let mut exported = ArrayViewMutD::try_from(view).unwrap();
    let mut view = ViewMut::try_from(exported.view_mut()).unwrap();
    view.fill(-1);
    view.add(&same.optimize().view()).unwrap();
    view.scale(3);
    view.add_scaled(7, &same.view()).unwrap();
    exported += 4;
}
