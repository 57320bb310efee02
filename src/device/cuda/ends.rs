//! What the device's end of a transfer may be.
//!
//! cudarc's pointer traits are safe to implement, so they can give any address and any length. A copy
//! trusts both, and so takes only the implementations that are listed here.

use cudarc::driver::{
    CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, MappedBuffer, UnifiedSlice, UnifiedView,
    UnifiedViewMut,
};

use super::{Buffer, Slice, SliceMut};

/// What [`Stream::download`](super::Stream::download) reads: our buffers and slices, and cudarc's. Sealed.
///
/// ```
/// # use tensorheap::device::cuda::{Stream, TransferSource};
/// fn fetch(stream: &Stream, from: &impl TransferSource<f32>) -> tensorheap::Result<Vec<f32>> {
///     Ok(stream.download(from, stream.cuda().alloc_pinned(from.len())?)?.wait()?.to_vec())
/// }
/// ```
///
/// A pointer of your own is not enough:
/// ```compile_fail,E0277
/// # use tensorheap::{cudarc::driver::DevicePtr, device::cuda::{Pinned, Stream}};
/// fn fetch(stream: &Stream, from: &impl DevicePtr<f32>, to: Pinned<f32>) {
///     stream.download(from, to);
/// }
/// ```
pub trait TransferSource<T>: DevicePtr<T> + Readable<T> {}

impl<T, P: DevicePtr<T> + Readable<T>> TransferSource<T> for P {}

/// What [`Stream::upload`](super::Stream::upload) writes: our buffers and slices, and cudarc's. Sealed.
///
/// ```
/// # use tensorheap::device::cuda::{Pinned, Stream, TransferTarget};
/// fn send(stream: &Stream, from: Pinned<f32>, to: &mut impl TransferTarget<f32>) -> tensorheap::Result<()> {
///     stream.upload(from, to).map(drop)
/// }
/// ```
///
/// A pointer of your own is not enough:
/// ```compile_fail,E0277
/// # use tensorheap::{cudarc::driver::DevicePtrMut, device::cuda::{Pinned, Stream}};
/// fn send(stream: &Stream, from: Pinned<f32>, to: &mut impl DevicePtrMut<f32>) {
///     stream.upload(from, to);
/// }
/// ```
pub trait TransferTarget<T>: DevicePtrMut<T> + Writable<T> {}

impl<T, P: DevicePtrMut<T> + Writable<T>> TransferTarget<T> for P {}

// Two seals, each with the element type: for an element of its own, any crate can implement
// `DevicePtrMut<Its>` for `Slice<Its>`, or `DevicePtr<Its>` for `Buffer<u8>`.
pub trait Readable<T> {}
pub trait Writable<T> {}

macro_rules! seal {
    ($seal:ident: $($type:ty),*) => {$(impl<T> $seal<T> for $type {})*};
}

seal!(Readable: Buffer<T>, Slice<'_, T>, SliceMut<'_, T>, CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
seal!(Readable: UnifiedSlice<T>, UnifiedView<'_, T>, UnifiedViewMut<'_, T>);
seal!(Writable: Buffer<T>, SliceMut<'_, T>, CudaSlice<T>, CudaViewMut<'_, T>);
seal!(Writable: UnifiedSlice<T>, UnifiedViewMut<'_, T>);
impl Readable<u8> for MappedBuffer {}
