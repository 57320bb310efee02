//! Raw elements in and out, in any order, through no more memory than the tensor and a small buffer.

use super::content::{Content, zeroed};
use super::invalid;
use crate::Result;
use crate::tensor::walk::{Strided, update_row};
use crate::tensor::{AnyTensor, DType, Geometry, Storage, Tensor, kernels};
use allocator_api2::alloc::Allocator;
use std::io::{ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::{iter, slice};

/// The most that is reordered at a time. More makes longer runs, but they should stay in the cache.
const STAGING_BYTES: usize = 1 << 20;
/// What is used instead, on the stack, for a small tensor or when its memory has no more to give.
const STACK_BYTES: usize = 1 << 14;
/// How much is read at a time: little enough to be still in the cache for its checksum and its byte order.
const READ_BYTES: usize = 1 << 18;
/// How much of each row is written at a time, from a file in Fortran order. More makes shorter reads.
const BAND_BYTES: usize = 256;

pub(super) const HOST_IS_BIG_ENDIAN: bool = cfg!(target_endian = "big");

/// How a file stores a tensor.
pub(super) struct Array {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) big_endian: bool,
    pub(super) fortran_order: bool,
}

impl Array {
    /// That of the tensor, which is contiguous.
    pub(super) fn geometry(&self) -> Result<Geometry> {
        Geometry::contiguous(&self.shape).map_err(|error| invalid(error.to_string()))
    }

    pub(super) fn bytes(&self) -> Result<usize> {
        Ok(self.dtype.bytes_of(self.geometry()?.len()))
    }

    /// Whether `data`, as it lies, is aligned and valid elements of the tensor.
    pub(super) fn is_usable_as(&self, data: &[u8]) -> bool {
        !(data.is_empty() || self.is_turned() || self.big_endian != HOST_IS_BIG_ENDIAN)
            && data.as_ptr().addr().is_multiple_of(self.dtype.size_bytes())
            && (self.dtype != DType::Bool || data.iter().fold(0, |all, byte| all | byte) <= 1)
    }

    fn is_turned(&self) -> bool {
        self.fortran_order
            && !self.shape.contains(&0)
            && self.shape.iter().filter(|&&len| len > 1).count() > 1
    }
}

pub(super) enum Source<'a> {
    /// From this position on.
    At(&'a Content, u64),
    /// It can only be read in order.
    Stream(&'a mut dyn Read),
}

impl Source<'_> {
    /// Writes all of `buffer` with valid elements, from `offset` bytes into the array.
    fn fill(&mut self, array: &Array, offset: usize, buffer: &mut [MaybeUninit<u8>]) -> Result<()> {
        for (chunk, offset) in buffer.chunks_mut(READ_BYTES).zip((offset as u64..).step_by(READ_BYTES)) {
            match self {
                Self::Stream(stream) => stream.read_exact(zeroed(chunk))?,
                Self::At(content, start) => {
                    content.fill(*start + offset, chunk).map_err(|error| match error.kind() {
                        ErrorKind::UnexpectedEof => invalid("the file was truncated after it was opened"),
                        _ => error.into(),
                    })?
                }
            }
            // SAFETY: just written.
            let bytes = unsafe { chunk.assume_init_mut() };
            if array.dtype == DType::Bool {
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            } else if array.big_endian != HOST_IS_BIG_ENDIAN {
                swap_bytes(array.dtype, bytes);
            }
        }
        Ok(())
    }
}

fn swap_bytes(dtype: DType, bytes: &mut [u8]) {
    fn swap<W: bytemuck::Pod>(bytes: &mut [u8], swap: impl Fn(W) -> W) {
        update_row(bytemuck::cast_slice_mut(bytes), |word| *word = swap(*word));
    }
    match (dtype, dtype.size_bytes()) {
        (DType::C64, _) | (_, 4) => swap(bytes, u32::swap_bytes),
        (_, 2) => swap(bytes, u16::swap_bytes),
        (_, 8) => swap(bytes, u64::swap_bytes),
        _ => {}
    }
}

/// Reads an array into a contiguous tensor.
pub(super) fn read<A: Allocator>(mut source: Source<'_>, array: &Array, memory: A) -> Result<AnyTensor<A>> {
    let (geometry, bytes) = (array.geometry()?, array.bytes()?);
    // SAFETY: it is written whole below, or dropped.
    let storage = unsafe { Storage::allocate(bytes, false, memory, &[]) }?;
    // SAFETY: the new storage's bytes, which nobody else can reach.
    let target = unsafe { slice::from_raw_parts_mut(storage.block().start.as_ptr().cast(), bytes) };
    match array.is_turned() {
        true => with_staging(storage.memory(), bytes, |staging| read_turned(source, array, target, staging))?,
        false => source.fill(array, 0, target)?,
    }
    Ok(AnyTensor { storage, geometry, dtype: array.dtype })
}

/// Writes all of `target` from an array in Fortran order, where each index of the last axis has a column of
/// consecutive elements.
///
/// Columns are read a band at a time, and tall ones in pieces, side by side: one after another, each would
/// pass through every cache line of the target.
fn read_turned(
    mut source: Source<'_>,
    array: &Array,
    target: &mut [MaybeUninit<u8>],
    staging: &mut [MaybeUninit<u8>],
) -> Result<()> {
    let turned = Geometry::from_axes(0, array.geometry()?.axes().rev().filter(|&(len, _)| len > 1));
    let (width, column_len) = (array.dtype.size_bytes(), turned.len() / turned.shape()[0]);
    let room = staging.len() / width;
    let band_len = (room / column_len).max(if let Source::At(..) = source { BAND_BYTES / width } else { 1 });
    for (band, first) in turned.split(0, band_len)?.zip((0..).step_by(band_len * column_len)) {
        let (columns, mut next) = (band.shape()[0], first);
        for_each_piece(&band.select(0, 0)?, room / columns, &mut |piece| {
            let staged = &mut staging[..columns * piece.len() * width];
            let run = if piece.len() == column_len { staged.len() } else { piece.len() * width };
            for (column, part) in staged.chunks_mut(run).enumerate() {
                source.fill(array, (next + column * column_len) * width, part)?;
            }
            next += piece.len();
            let to = Geometry::from_axes(piece.offset(), iter::once((columns, 1)).chain(piece.axes()));
            let (target, staged) = (NonNull::from(&mut *target).cast(), NonNull::from(staged).cast());
            // SAFETY: `to` is a part of the target's geometry, and as many elements were just staged.
            unsafe { copy_words(width, (target, &to), (staged, &Geometry::row_major(to.shape()))) };
            Ok(())
        })?;
    }
    Ok(())
}

/// Writes the elements in row-major order, little-endian.
pub(super) fn write<A: Allocator>(out: &mut dyn Write, tensor: &AnyTensor<A>) -> Result<()> {
    let (words, width, base) = (tensor.words()?, tensor.dtype.size_bytes(), tensor.storage.block().start);
    let bytes = words.len() * width;
    if bytes == 0 || words.is_contiguous() && !HOST_IS_BIG_ENDIAN {
        // SAFETY: the tensor's own words, which nobody writes during this borrow.
        return Ok(out.write_all(unsafe {
            slice::from_raw_parts(base.add(words.offset() * width).as_ptr(), bytes)
        })?);
    }
    with_staging(tensor.memory(), bytes, |staging| {
        for_each_piece(&words, staging.len() / width, &mut |piece| {
            let staged = &mut staging[..piece.len() * width];
            // SAFETY: the piece is a part of the tensor, and its copy is all of `staged`.
            let staged = unsafe {
                let to = (NonNull::from(&mut *staged).cast(), &Geometry::row_major(piece.shape()));
                copy_words(width, to, (base, piece));
                staged.assume_init_mut()
            };
            if HOST_IS_BIG_ENDIAN {
                swap_bytes(tensor.dtype, staged);
            }
            Ok(out.write_all(staged)?)
        })
    })
}

/// Lends `work` a buffer for a tensor of `bytes`, aligned for any word. It comes from the tensor's memory, so
/// that a budget counts it; a full budget makes the work slower, and must not make a save fail.
fn with_staging<A: Allocator>(
    memory: &A,
    bytes: usize,
    work: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<()>,
) -> Result<()> {
    let mut on_stack = [0; STACK_BYTES / size_of::<u64>()];
    let len = bytes.min(STAGING_BYTES).div_ceil(size_of::<u64>());
    let mut larger =
        (len > on_stack.len()).then(|| Tensor::<u64, _>::try_zeros_in(&[len], memory).ok()).flatten();
    let words = larger.as_mut().map_or(Ok(&mut on_stack[..]), Tensor::as_mut_slice)?;
    // SAFETY: the same bytes, and they are not read as words again.
    work(unsafe { slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size_of_val(words)) })
}

/// Visits `whole` in row-major order, in views of at most `room` elements.
fn for_each_piece(
    whole: &Geometry,
    room: usize,
    visit: &mut dyn FnMut(&Geometry) -> Result<()>,
) -> Result<()> {
    let rows = whole.shape().first().copied().unwrap_or(1);
    match room / (whole.len() / rows) {
        _ if whole.len() <= room => visit(whole),
        0 => (0..rows).try_for_each(|row| for_each_piece(&whole.select(0, row)?, room, visit)),
        fitting => whole.split(0, fitting)?.try_for_each(|piece| visit(&piece)),
    }
}

/// The words that a geometry reaches from an address.
type Words<'a> = (NonNull<u8>, &'a Geometry);

/// # Safety
/// The shapes are equal, and the words, of `width` bytes, are aligned. Those of `from` are initialised, and
/// those of `to` are distinct and in use by nobody else.
unsafe fn copy_words(width: usize, to: Words<'_>, from: Words<'_>) {
    fn typed<W>((base, geometry): Words<'_>) -> Strided<'_, W> {
        Strided { base: base.cast(), geometry }
    }
    // SAFETY: the caller's contract.
    unsafe {
        match width {
            1 => kernels::convert::<u8, u8>(typed(to), typed(from)),
            2 => kernels::convert::<u16, u16>(typed(to), typed(from)),
            4 => kernels::convert::<u32, u32>(typed(to), typed(from)),
            _ => kernels::convert::<u64, u64>(typed(to), typed(from)),
        }
    }
}
