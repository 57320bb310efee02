//! Loading and launching the kernels of `kernels.cu`.

use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::ptr;

use cudarc::driver::sys;

use super::Stream;
use super::context::{Context, call};
use crate::{Error, Result};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// Enough threads to hide the latency of memory, and few enough for several blocks on a multiprocessor.
const THREADS_PER_BLOCK: u64 = 256;
/// Beyond this each thread takes several elements. More evens out the last wave; fewer start sooner.
const BLOCKS_PER_MULTIPROCESSOR: u64 = 32;

/// One axis of two tensors of one shape. Strides count elements.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Axis {
    pub len: u64,
    pub y_stride: i64,
    pub x_stride: i64,
}

/// The elements that a kernel visits, the innermost axis first. Mirrored in `kernels.cu`.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Walk {
    count: u64,
    rank: u64,
    axes: [Axis; Self::MAX_RANK],
}

impl Walk {
    pub const MAX_RANK: usize = 32;

    /// Orders the axes so that neighbouring threads write neighbouring elements, and merges those that
    /// continue one another, since each further axis costs a division. `None` if there are no elements.
    pub fn new(given: impl Iterator<Item = Axis>) -> Option<Self> {
        let mut axes: smallvec::SmallVec<[Axis; 4]> = given.filter(|axis| axis.len != 1).collect();
        if axes.iter().any(|axis| axis.len == 0) {
            return None;
        }
        axes.sort_unstable_by_key(|axis| axis.y_stride.abs());
        axes.dedup_by(|outer, inner| {
            let span = inner.len as i64;
            let continues =
                (outer.y_stride, outer.x_stride) == (inner.y_stride * span, inner.x_stride * span);
            inner.len *= if continues { outer.len } else { 1 };
            continues
        });
        let mut walk = Self {
            count: axes.iter().map(|axis| axis.len).product(),
            rank: axes.len().max(1) as u64,
            axes: [Axis { len: 1, y_stride: 1, x_stride: 1 }; Self::MAX_RANK],
        };
        walk.axes[..axes.len()].copy_from_slice(&axes);
        Some(walk)
    }

    /// The number of elements, if they are one ascending run in both tensors.
    pub fn run(&self) -> Option<usize> {
        matches!(self.axes[..self.rank as usize], [Axis { y_stride: 1, x_stride: 1, .. }])
            .then_some(self.count as usize)
    }
}

/// The module, loaded on one device.
#[derive(Debug)]
pub(super) struct Kernels {
    module: sys::CUmodule,
    functions: BTreeMap<&'static str, sys::CUfunction>,
    max_blocks: u64,
    context: Context,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: likewise, and also from several at once.
unsafe impl Sync for Kernels {}

impl Kernels {
    pub fn load(context: &Context) -> Result<Self> {
        let multiprocessors =
            context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let max_blocks = multiprocessors as u64 * BLOCKS_PER_MULTIPROCESSOR;
        let mut module = ptr::null_mut();
        // SAFETY: the text ends in NUL, and `module` is a place for the answer.
        unsafe { call!(context, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let mut kernels = Self { module, functions: BTreeMap::new(), max_blocks, context: context.clone() };
        for (name, _) in PTX.split(".entry ").skip(1).filter_map(|entry| entry.split_once('(')) {
            let (mut function, terminated) = (ptr::null_mut(), CString::new(name).map_err(Error::other)?);
            // SAFETY: the module is loaded, the name ends in NUL, and `function` is a place for the answer.
            unsafe { call!(context, cuModuleGetFunction(&mut function, module, terminated.as_ptr())) }?;
            kernels.functions.insert(name, function);
        }
        Ok(kernels)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours. The allocator, dropped before it, has waited for all work on its memory.
        let _ = unsafe { call!(self.context, cuModuleUnload(self.module)) };
    }
}

impl Stream {
    /// Queues a kernel of `kernels.cu`.
    ///
    /// # Safety
    /// From `y` and `x`, the walk reaches only elements of the kernel's types, whose use has been announced.
    pub(crate) unsafe fn launch(&self, name: &str, y: u64, x: u64, scalar: u64, walk: &Walk) -> Result<()> {
        let kernels = self.cuda().kernels()?;
        let function = kernels.functions[name];
        let threads = walk.count.min(THREADS_PER_BLOCK);
        let blocks = walk.count.div_ceil(threads).min(kernels.max_blocks) as u32;
        let mut arguments = [&raw const y, &raw const x, &raw const scalar, ptr::from_ref(walk).cast()];
        let (arguments, stream) = (arguments.as_mut_ptr().cast::<*mut c_void>(), self.handle());
        // SAFETY: every kernel has these four parameters, which the driver copies. The rest is the caller's.
        unsafe {
            call!(
                self.context(),
                cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads as u32,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    ptr::null_mut()
                )
            )
        }
    }
}
