//! Our buffers in cudarc's calls, on cudarc's streams.

use std::thread;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use standin_cuda::is_real;
use tensorheap::Error;
use tensorheap::device::DeviceOptions;
use tensorheap::device::cuda::Cuda;
use tensorheap::tensor::Tensor;

use crate::rig::{BIG, MIB, Stall, assert_marked, is_own_process, mark, marked, on_device, with_pages};

#[test]
fn no_driver_or_device_is_a_clear_error() {
    // Where there is a driver, this hides its devices.
    if is_own_process(&[("CUDA_VISIBLE_DEVICES", "".as_ref())]) {
        assert!(matches!(Cuda::new(0), Err(Error::Unavailable(why)) if why.contains("CUDA")));
    }
}

#[test]
fn a_device_has_one_allocator() {
    with_pages(|rig| {
        let ordinal = rig.cuda.context().ordinal();
        assert_eq!(Cuda::new(ordinal)?.default_stream(), rig.cuda.default_stream());
        assert!(matches!(Cuda::with_options(ordinal, DeviceOptions::new()), Err(Error::InvalidArgument(_))));
        assert!(matches!(Cuda::new(usize::MAX), Err(Error::Unavailable(_))));

        let theirs = CudaContext::new(ordinal)?.new_stream()?;
        assert_eq!(rig.cuda.adopt_stream(theirs.clone())?, rig.cuda.adopt_stream(theirs)?);
        Ok(())
    });
}

#[test]
fn copies_mix_our_buffers_with_cudarcs() {
    on_device(|rig| {
        let [stream] = rig.streams();
        let (raw, mut ours) = (stream.cudarc(), stream.alloc_zeros::<u16>(5)?);
        raw.memcpy_dtod(&raw.clone_htod(&[1, 2, 3])?, &mut ours.slice_mut(1..=3)?)?;
        assert_eq!(raw.clone_dtoh(&raw.clone_dtod(&ours)?)?, [0, 1, 2, 3, 0]);
        assert!(ours.slice(5..).is_ok() && ours.slice(..6).is_err() && ours.slice(..=usize::MAX).is_err());
        Ok(())
    });
}

#[test]
fn a_stream_that_was_never_adopted_is_safe_too() {
    on_device(|rig| {
        let [home] = rig.streams();
        let unknown = rig.cuda.context().new_stream()?;
        let first = rig.stall(&home);
        let (buffer, mut copy) = (marked(&home, 1024, 1)?, home.alloc(1024)?);
        let second = rig.stall_cudarc(&unknown);
        [first, second].iter().for_each(Stall::assert_lasts);
        unknown.memcpy_dtod(&buffer, &mut copy)?;
        drop((unknown, buffer));
        assert_marked(&home, &marked(&home, 1024, 2)?, 2)?;
        assert_marked(&home, &copy, 1)
    });
}

#[test]
fn the_per_thread_stream_is_another_stream_on_every_thread() {
    on_device(|rig| {
        let per_thread = rig.cuda.context().per_thread_stream();
        let stream = rig.cuda.adopt_stream(per_thread.clone())?;
        rig.cuda.set_limit(Some(BIG + 4 * MIB))?;
        let step = |value| {
            let (mut buffer, mut copy) = (stream.alloc(BIG)?, stream.alloc::<u8>(256)?);
            mark(&per_thread, &mut buffer, value)?;
            let stall = rig.stall_cudarc(&per_thread);
            per_thread.memcpy_dtod(&buffer.slice(..256)?, &mut copy)?;
            stall.assert_lasts();
            Ok::<_, Error>(copy)
        };
        let copies =
            [1, 2, 3].map(|value| thread::scope(|scope| scope.spawn(|| step(value)).join().unwrap()));
        assert_eq!(rig.cuda.stats().host_waits, 0);
        (1..).zip(copies).try_for_each(|(value, copy)| assert_marked(&stream, &copy?, value))
    });
}

const ADD_ONE: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry add_one(.param .u64 y, .param .u64 x)
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<3>;
    mov.u32 %r0, %tid.x;
    mul.wide.u32 %rd0, %r0, 4;
    ld.param.u64 %rd1, [x];
    add.s64 %rd1, %rd1, %rd0;
    ld.global.u32 %r1, [%rd1];
    add.s32 %r1, %r1, 1;
    ld.param.u64 %rd2, [y];
    add.s64 %rd2, %rd2, %rd0;
    st.global.u32 [%rd2], %r1;
    ret;
}";

#[test]
fn a_kernel_argument_records_its_stream_even_if_it_is_forgotten() {
    on_device(|rig| {
        let [a, b] = rig.streams();
        let kernel = rig.cuda.context().load_module(Ptx::from_src(ADD_ONE))?.load_function("add_one")?;
        let (mut x, mut y) = (a.alloc::<u32>(3)?, a.alloc::<u32>(3)?);
        a.cudarc().memcpy_htod(&[10, 20, 30], &mut x)?;
        let stall = rig.stall(&b);
        let grid = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (3, 1, 1), shared_mem_bytes: 0 };
        let forgotten = std::mem::ManuallyDrop::new(x.arg(&b)?);
        // SAFETY: the kernel takes two pointers, and touches one element of each per thread.
        unsafe { b.cudarc().launch_builder(&kernel).arg(&y.arg_mut(&b)?).arg(&*forgotten).launch(grid) }?;
        drop(x);
        stall.assert_lasts();
        let _next = a.alloc_zeros::<u32>(3)?;
        assert_eq!(a.cudarc().clone_dtoh(&y)?, [11, 21, 31]);
        Ok(())
    });
}

#[test]
fn cublas_takes_buffers_and_tensors() {
    if !is_real() {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(standin_cuda::library_path(), folder.path().join("libcublas.so")).unwrap();
        let searched = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = [folder.path().to_owned()].into_iter().chain(std::env::split_paths(&searched));
        if !is_own_process(&[("LD_LIBRARY_PATH", &std::env::join_paths(folders).unwrap())]) {
            return;
        }
    }
    on_device(|rig| {
        let [loader, compute] = rig.streams();
        let blas = CudaBlas::new(compute.cudarc().clone()).map_err(Error::other)?;
        let a = Tensor::from_slice(&[2, 2], &[1.0f32, 2.0, 3.0, 4.0]).to_device(loader.clone())?;
        let (mut b, mut c) = (loader.alloc::<f32>(2)?, loader.alloc_zeros::<f32>(2)?);
        let stall = rig.stall(&loader);
        loader.cudarc().memcpy_htod(&[10.0, 100.0], &mut b)?;
        let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
        let sizes =
            GemmConfig { transa, transb, m: 2, n: 1, k: 2, alpha: 1.0, lda: 2, ldb: 2, beta: 0.0, ldc: 2 };
        // SAFETY: the sizes are those of the operands.
        unsafe { blas.gemm(sizes, &a.as_device_slice()?, &b, &mut c) }.map_err(Error::other)?;
        drop((a, b));
        let _next = [loader.alloc_zeros::<f32>(4)?, loader.alloc_zeros(2)?];
        stall.assert_lasts();
        assert_eq!(loader.cudarc().clone_dtoh(&c)?, [310.0, 420.0]);
        Ok(())
    });
}
