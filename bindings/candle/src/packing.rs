//! Copies a view so that the copy lies in memory as the view does.
//!
//! candle chooses its kernels by layout. They round differently, and `LayerNorm`'s for contiguous tensors has no
//! backward pass. So a block's output that came back contiguous would change the gradients.

use std::cmp::Reverse;

use candle_core::{D, Result, Tensor};

/// The view's elements in the order of its memory, those of a broadcast once, with a gap if it has any.
pub fn pack(view: &Tensor) -> Result<Tensor> {
    let Some(Packing { axes, gap }) = Packing::of(view) else { return Ok(view.clone()) };
    let once = axes.iter().try_fold(view.clone(), |view, &(axis, len)| view.narrow(axis, 0, len))?;
    let order: Vec<_> = axes.iter().map(|&(axis, _)| axis).collect();
    let packed = once.permute(order)?.unsqueeze(D::Minus1)?;
    match gap {
        Some(place) => packed.pad_with_zeros(place, 0, 1),
        None => Ok(packed),
    }
}

/// Turns a contiguous copy of `pack(view)` into a view like `view`.
pub fn unpack(packed: &Tensor, view: &Tensor) -> Result<Tensor> {
    let Some(Packing { axes, gap }) = Packing::of(view) else { return Ok(packed.clone()) };
    let place = gap.unwrap_or(0);
    let elements = packed.narrow(place, 0, packed.dim(place)? - usize::from(gap.is_some()))?;
    let mut places: Vec<_> = (0..axes.len()).collect();
    places.sort_by_key(|&place| axes[place].0);
    elements.squeeze(D::Minus1)?.permute(places)?.broadcast_as(view.shape())
}

struct Packing {
    /// Each axis and its length without broadcasting, outermost first.
    axes: Vec<(usize, usize)>,
    /// The place among them, or after the last, of the innermost axis that ends in a gap.
    gap: Option<usize>,
}

impl Packing {
    /// `None` where any copy will do.
    fn of(view: &Tensor) -> Option<Self> {
        if view.is_contiguous() || view.elem_count() == 0 {
            return None;
        }
        let strides = view.stride();
        let lens = view.dims().iter().zip(strides).map(|(&len, &stride)| if stride == 0 { 1 } else { len });
        let mut axes: Vec<_> = lens.enumerate().collect();
        axes.sort_by_key(|&(axis, _)| Reverse(strides[axis]));
        let mut dense_stride = 1;
        let leaps = axes.iter().rposition(|&(axis, len)| {
            let leaps = len > 1 && strides[axis] != dense_stride;
            dense_stride *= len;
            leaps
        });
        Some(Self { axes, gap: leaps.map(|place| place + 1) })
    }
}
