//! Host memory is the caller's again once a copy has returned, whichever driver call fails.

use standin_cuda::{Gpu, OUT_OF_MEMORY};
use tensorheap::Result;
use tensorheap::device::cuda::Cuda;
use tensorheap::tensor::{Tensor, View, ViewMut};

#[test]
fn a_failed_download_does_not_write_later() -> Result<()> {
    for calls in 0..20 {
        let gpu = Gpu::new();
        let cuda = Cuda::new(gpu.ordinal())?;
        let (sevens, mut pinned) =
            (Tensor::try_full_in(&[4], 7u32, cuda.new_stream()?)?, cuda.alloc_pinned::<u32>(4)?);
        gpu.fail_after(calls, OUT_OF_MEMORY);
        // SAFETY: no copy is under way.
        drop(sevens.copy_to_host(&mut ViewMut::from_slice(&[4], unsafe { pinned.as_mut_slice() })?));
        let failed_call = gpu.heal();
        pinned.fill_with(|_| 1);
        gpu.run();
        assert_eq!(pinned.to_vec(), [1; 4], "after {failed_call:?} failed");
    }
    Ok(())
}

#[test]
fn a_failed_upload_does_not_read_later() -> Result<()> {
    for calls in 0..20 {
        let gpu = Gpu::new();
        let cuda = Cuda::new(gpu.ordinal())?;
        let (mut target, mut pinned) =
            (Tensor::try_full_in(&[4], 7u32, cuda.new_stream()?)?, cuda.alloc_pinned::<u32>(4)?);
        pinned.fill_with(|_| 7);
        gpu.fail_after(calls, OUT_OF_MEMORY);
        // SAFETY: no copy is under way.
        drop(target.copy_from_host(&View::from_slice(&[4], unsafe { pinned.as_mut_slice() })?));
        let failed_call = gpu.heal();
        pinned.fill_with(|_| 1);
        assert_eq!(target.to_host()?.as_slice()?, [7; 4], "after {failed_call:?} failed");
    }
    Ok(())
}
