//! Constructors.

use super::geometry::shape_error;
use super::{Block, DefaultMemory, Element, Geometry, Memory, Operand, Storage, Tensor, checked_len};
use crate::{Error, Result};
use allocator_api2::alloc::Allocator;
use std::mem::MaybeUninit;

/// From the fallible constructor that takes a memory, makes the three that panic or use the default one.
///
/// The tensor is put together last, in inlined code, so that it is written once, where it is to stay. Moving it
/// through memory takes several times as long as allocating a small one.
macro_rules! constructors {
    ($(
        #[doc = $what:literal]
        #[example($arguments:literal => $values:literal)]
        fn $plain:ident, $fallible:ident, $plain_in:ident, $fallible_in:ident<$bound:ident>
            ($($name:ident: $type:ty),*; $memory:ident) $body:block
    )*) => {$(
        impl<T: Element> Tensor<T> {
            #[doc = concat!($what, "\n\n# Panics\nWhere [`Self::", stringify!($fallible), "`] fails.")]
            #[doc = concat!(
                "\n```\n# use tensorheap::tensor::Tensor;\nlet tensor = Tensor::<i32>::", stringify!($plain), "(", $arguments,
                ");\nassert_eq!(tensor.as_slice().unwrap(), ", $values, ");\n```"
            )]
            #[inline]
            #[track_caller]
            pub fn $plain($($name: $type),*) -> Self {
                Self::$plain_in($($name,)* DefaultMemory::default())
            }

            #[doc = concat!($what, "\n\n# Errors\nAs for [`Self::", stringify!($fallible_in), "`].")]
            #[inline]
            pub fn $fallible($($name: $type),*) -> Result<Self> {
                Self::$fallible_in($($name,)* DefaultMemory::default())
            }
        }

        impl<T: Element, M: $bound> Tensor<T, M> {
            #[doc = concat!($what, "\n\n# Panics\nWhere [`Self::", stringify!($fallible_in), "`] fails.")]
            #[inline(always)]
            #[track_caller]
            pub fn $plain_in($($name: $type,)* $memory: M) -> Self {
                match Self::$fallible_in($($name,)* $memory) {
                    Ok(tensor) => tensor,
                    Err(error) => fail(error),
                }
            }

            #[doc = $what]
            ///
            /// # Errors
            /// [`Error::Shape`] if the shape overflows or does not suit the data; [`Error::OutOfMemory`].
            #[inline(always)]
            pub fn $fallible_in($($name: $type,)* $memory: M) -> Result<Self> $body
        }
    )*};
}

#[cold]
#[track_caller]
pub(super) fn fail(error: Error) -> ! {
    panic!("{error}")
}

constructors! {
    /// A tensor of zeros.
    #[example("&[2, 2]" => "[0, 0, 0, 0]")]
    fn zeros, try_zeros, zeros_in, try_zeros_in<Memory>(shape: &[usize]; memory) {
        // SAFETY: it is zeroed.
        unsafe { Self::allocate(shape, true, memory) }
    }

    /// A tensor with `value` everywhere.
    #[example("&[3], 7" => "[7, 7, 7]")]
    fn full, try_full, full_in, try_full_in<Memory>(shape: &[usize], value: T; memory) {
        let len = checked_len(shape)?;
        // SAFETY: the storage is new, holds `len` elements, and is written whole or dropped.
        unsafe {
            let storage = Storage::allocate(len * size_of::<T>(), false, memory, &[])?;
            let flat = Operand { block: storage.block(), geometry: &Geometry::row_major(&[len]) };
            M::Block::fill(flat, value)?;
            Ok(Self::from_parts(storage, Geometry::row_major(shape)))
        }
    }

    /// A tensor of `element(index)`, where the index counts elements in row-major order.
    #[example("&[2, 2], |index| 10 * index as i32" => "[0, 10, 20, 30]")]
    fn from_fn, try_from_fn, from_fn_in, try_from_fn_in<Allocator>
        (shape: &[usize], element: impl FnMut(usize) -> T; memory)
    {
        let write = |writer: &mut Writer<'_, T>| writer.write_iter((0..writer.remaining()).map(element));
        Self::try_build_in(shape, write, memory)
    }

    /// A copy of `values`, in row-major order.
    #[example("&[2, 2], &[1, 2, 3, 4]" => "[1, 2, 3, 4]")]
    fn from_slice, try_from_slice, from_slice_in, try_from_slice_in<Allocator>
        (shape: &[usize], values: &[T]; memory)
    {
        require_len(shape, values.len())?;
        Self::try_build_in(shape, |writer| writer.write(values), memory)
    }

    /// A tensor that `write` fills, with no zeroing first. It must write every element; its error is passed on.
    #[example("&[3], |writer| { writer.write(&[1])?; writer.write_iter(2..4) }" => "[1, 2, 3]")]
    fn build, try_build, build_in, try_build_in<Allocator>
        (shape: &[usize], write: impl FnOnce(&mut Writer<'_, T>) -> Result<()>; memory)
    {
        let len = checked_len(shape)?;
        // SAFETY: it is dropped below unless the writer got to its end.
        let storage = unsafe { Storage::allocate(len * size_of::<T>(), false, memory, &[]) }?;
        let start = storage.block().start.cast().as_ptr();
        // SAFETY: the storage's own elements, which nobody else can reach.
        let mut writer = Writer { shape, rest: unsafe { std::slice::from_raw_parts_mut(start, len) } };
        write(&mut writer)?;
        match writer.remaining() {
            // SAFETY: the storage holds the shape's elements, and all were written.
            0 => Ok(unsafe { Self::from_parts(storage, Geometry::row_major(shape)) }),
            missing => Err(shape_error(format_args!("{missing} elements of shape {shape:?} were not written"))),
        }
    }
}

#[inline]
pub(crate) fn require_len(shape: &[usize], len: usize) -> Result<()> {
    match checked_len(shape)? {
        needed if needed == len => Ok(()),
        needed => Err(shape_error(format_args!("shape {shape:?} needs {needed} elements, found {len}"))),
    }
}

/// Fills a new tensor in row-major order, and knows how far it got. See [`Tensor::build`].
///
/// ```
/// use tensorheap::tensor::Tensor;
///
/// let rows = [[1.0f32, 2.0], [3.0, 4.0]];
/// let batch = Tensor::try_build(&[2, 2], |writer| rows.iter().try_for_each(|row| writer.write(row)))?;
/// assert_eq!(batch.sum(), 10.0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
///
/// A writer cannot vouch for another tensor:
///
/// ```compile_fail,E0521
/// # use tensorheap::tensor::Tensor;
/// Tensor::<u8>::build(&[0], |done| Tensor::try_build(&[9], |blank| Ok(std::mem::swap(done, blank))).map(drop));
/// ```
#[derive(Debug)]
pub struct Writer<'a, T> {
    shape: &'a [usize],
    rest: &'a mut [MaybeUninit<T>],
}

impl<T: Element> Writer<'_, T> {
    /// How many elements are still to be written.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    /// Appends `values`.
    ///
    /// # Errors
    /// [`Error::Shape`] if they do not fit. None is written then.
    #[inline]
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        let Some(next) = self.rest.split_off_mut(..values.len()) else { return Err(self.overfull()) };
        next.write_copy_of_slice(values);
        Ok(())
    }

    /// Appends all of `values`.
    ///
    /// # Errors
    /// [`Error::Shape`] if they do not fit. None counts as written then.
    #[inline]
    pub fn write_iter(&mut self, values: impl IntoIterator<Item = T>) -> Result<()> {
        let (mut values, mut written) = (values.into_iter(), 0);
        for (place, value) in self.rest.iter_mut().zip(&mut values) {
            place.write(value);
            written += 1;
        }
        if written == self.remaining() && values.next().is_some() {
            return Err(self.overfull());
        }
        self.rest = &mut std::mem::take(&mut self.rest)[written..];
        Ok(())
    }

    fn overfull(&self) -> Error {
        shape_error(format_args!("more elements were written than shape {:?} holds", self.shape))
    }
}
