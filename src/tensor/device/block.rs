//! A block of device memory. Operations are queued on the stream of the block that they write.

use std::sync::Arc;

use crate::device::Access;
use crate::device::cuda::{Axis, Buffer, Stream, Walk, call};
use crate::tensor::DType::{BF16, F16, F32};
use crate::tensor::{Block, DType, Element, MAX_RANK, Number, Operand, Tensor};
use crate::{Error, Result};

const _: () = assert!(MAX_RANK <= Walk::MAX_RANK);

#[derive(Clone, Debug)]
pub struct DeviceBlock(pub(super) Arc<Buffer<u8>>);

pub(super) type Elements<'a> = Operand<'a, DeviceBlock>;

impl Elements<'_> {
    /// Announces work on these elements, and gives the address of the first.
    pub(super) fn announce<T>(&self, stream: &Stream, access: Access) -> Result<u64> {
        stream.announce(self.block.0.block(), access)?;
        Ok(self.block.address() + (self.geometry.offset() * size_of::<T>()) as u64)
    }

    /// # Safety
    /// The kernel is for elements of `T`, as these are, and nobody else is using them.
    unsafe fn update<T>(&self, kernel: &str, scalar: u64) -> Result<()> {
        let Some(walk) = self.walk_with(self) else { return Ok(()) };
        let stream = self.block.0.home();
        let y = self.announce::<T>(stream, Access::Write)?;
        // SAFETY: the walk follows the geometry, and the rest is the caller's contract.
        unsafe { stream.launch(kernel, y, y, scalar, &walk) }
    }

    fn walk_with(&self, source: &Self) -> Option<Walk> {
        let axes = self.geometry.axes().zip(source.geometry.strides());
        Walk::new(axes.map(|((len, y), &x)| Axis { len: len as u64, y_stride: y as i64, x_stride: x as i64 }))
    }
}

/// The value as every kernel takes its scalar: in the low bits.
fn scalar<T: Element>(value: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u64::from_le_bytes(bytes)
}

/// The kernel for the element's size, out of those for 1, 2, 4 and 8 bytes.
fn by_width<T>(names: [&str; 4]) -> &str {
    names[size_of::<T>().ilog2() as usize]
}

fn no_kernel(operation: &str, from: DType, to: DType) -> Error {
    let types = if from == to { to.to_string() } else { format!("{from} into {to}") };
    Error::Unavailable(format!("the device has no kernel to {operation} {types}"))
}

// SAFETY: each operation announces its operands, then queues a kernel for their types whose walk follows their
// geometries, or a plain copy or memset where that walk is one run.
unsafe impl Block for DeviceBlock {
    fn bytes(&self) -> usize {
        self.0.len()
    }

    fn address(&self) -> u64 {
        self.0.address()
    }

    fn is_kept_by_graph(&self) -> bool {
        self.0.block().is_kept_by_graph()
    }

    unsafe fn fill<T: Element>(target: Elements<'_>, value: T) -> Result<()> {
        let stream = target.block.0.home();
        let Some(walk) = target.walk_with(&target) else { return Ok(()) };
        let y = target.announce::<T>(stream, Access::Write)?;
        // SAFETY: see above.
        unsafe {
            match (walk.run(), scalar(value)) {
                (Some(len), 0) => stream.zero(y, len * size_of::<T>()),
                (_, bits) => stream.launch(
                    by_width::<T>(["fill_u8", "fill_u16", "fill_u32", "fill_u64"]),
                    y,
                    y,
                    bits,
                    &walk,
                ),
            }
        }
    }

    unsafe fn convert<T: Element, U: Element>(target: Elements<'_>, source: Elements<'_>) -> Result<()> {
        let stream = target.block.0.home();
        let kernel = match (U::DTYPE, T::DTYPE) {
            (from, to) if from == to => by_width::<T>(["copy_u8", "copy_u16", "copy_u32", "copy_u64"]),
            (F32, F16) => "cast_f32_f16",
            (F32, BF16) => "cast_f32_bf16",
            (F16, F32) => "cast_f16_f32",
            (F16, BF16) => "cast_f16_bf16",
            (BF16, F32) => "cast_bf16_f32",
            (BF16, F16) => "cast_bf16_f16",
            (from, to) => return Err(no_kernel("cast", from, to)),
        };
        let Some(walk) = target.walk_with(&source) else { return Ok(()) };
        let (x, y) =
            (source.announce::<U>(stream, Access::Read)?, target.announce::<T>(stream, Access::Write)?);
        // SAFETY: see above.
        unsafe {
            match walk.run().filter(|_| T::DTYPE == U::DTYPE).map(|len| len * size_of::<T>()) {
                Some(bytes) => call!(stream.context(), cuMemcpyDtoDAsync_v2(y, x, bytes, stream.handle())),
                None => stream.launch(kernel, y, x, 0, &walk),
            }
        }
    }

    unsafe fn scale<T: Number>(target: Elements<'_>, factor: T) -> Result<()> {
        let kernel = match T::DTYPE {
            F32 => "scale_f32",
            F16 => "scale_f16",
            BF16 => "scale_bf16",
            other => return Err(no_kernel("scale", other, other)),
        };
        // SAFETY: see above.
        unsafe { target.update::<T>(kernel, scalar(factor.cast::<f32>())) }
    }

    unsafe fn divide<T: Number>(target: Elements<'_>, divisor: f64) -> Result<()> {
        if T::DTYPE != F32 {
            return Err(no_kernel("divide", T::DTYPE, T::DTYPE));
        }
        // SAFETY: see above.
        unsafe { target.update::<T>("divide_f32", scalar(divisor)) }
    }

    unsafe fn all_finite<T: Element>(source: Elements<'_>) -> Result<bool> {
        let stream = source.block.0.home();
        if T::DTYPE != F32 {
            return Err(no_kernel("inspect", T::DTYPE, T::DTYPE));
        }
        let Some(walk) = source.walk_with(&source) else { return Ok(true) };
        stream.refuse_capture("looking for infinities")?;
        let flag = Tensor::<u32, _>::try_zeros_in(&[], stream.clone())?;
        let (x, y) = (
            source.announce::<T>(stream, Access::Read)?,
            flag.operand().announce::<u32>(stream, Access::Write)?,
        );
        // SAFETY: see above. Of `y`, this kernel writes only the first element.
        unsafe { stream.launch("flag_not_finite_f32", y, x, 0, &walk) }?;
        Ok(flag.to_host()?.as_slice()? == [0])
    }

    unsafe fn add_scaled<T: Number, U: Element>(
        target: Elements<'_>,
        factor: T,
        source: Elements<'_>,
    ) -> Result<()> {
        let stream = target.block.0.home();
        let kernel = match (U::DTYPE, T::DTYPE) {
            (F32, F32) => "axpy_f32",
            (F16, F32) => "axpy_f16",
            (BF16, F32) => "axpy_bf16",
            (from, to) => return Err(no_kernel("add", from, to)),
        };
        let Some(walk) = target.walk_with(&source) else { return Ok(()) };
        let (x, y) =
            (source.announce::<U>(stream, Access::Read)?, target.announce::<T>(stream, Access::Write)?);
        // SAFETY: see above.
        unsafe { stream.launch(kernel, y, x, scalar(factor), &walk) }
    }
}
