//! Tensors in groups.

use candle_core::{Result, Tensor};

/// What a block takes and gives, and what a dataset loads: a tensor, or a tuple, array, vector or option of
/// such. Implement it for a struct of your own by mapping each field.
///
/// ```
/// use candle_core::{Result, Tensor};
///
/// #[derive(Clone)]
/// struct State {
///     hidden: Tensor,
///     mask: Option<Tensor>,
/// }
///
/// impl tensorheap_candle::Tensors for State {
///     fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
///         Ok(Self { hidden: f(&self.hidden)?, mask: self.mask.map_tensors(f)? })
///     }
/// }
/// ```
pub trait Tensors: Clone {
    /// The same group with each tensor replaced by what `f` makes of it, always in the same order.
    ///
    /// # Errors
    /// The first of `f`'s.
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self>;
}

pub fn list(group: &impl Tensors) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    group.map_tensors(&mut |tensor| {
        tensors.push(tensor.clone());
        Ok(tensor.clone())
    })?;
    Ok(tensors)
}

impl Tensors for Tensor {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        f(self)
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        self.as_ref().map(|part| part.map_tensors(f)).transpose()
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        self.iter().map(|part| part.map_tensors(f)).collect()
    }
}

impl<T: Tensors, const N: usize> Tensors for [T; N] {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let mut mapped = self.clone();
        for part in &mut mapped {
            *part = part.map_tensors(f)?;
        }
        Ok(mapped)
    }
}

macro_rules! tuples {
    ($(($($field:tt $type:ident),*))*) => {$(
        impl<$($type: Tensors),*> Tensors for ($($type,)*) {
            fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
                Ok(($(self.$field.map_tensors(f)?,)*))
            }
        }
    )*};
}

tuples! {
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}
