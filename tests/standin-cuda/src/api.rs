//! The driver's C interface. Pointers arrive as references, which C callers must make valid anyway.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

use crate::device::{self, Device, Handle, Work, handle, owner};
use crate::memory::Kind;
use crate::ptx::{self, Launch};
use crate::status::{NOT_FOUND, Outcome, Refusal, require};
use crate::{DEVICE_NAME, VERSION_VARIABLE};

type Out<'a, T> = &'a mut MaybeUninit<T>;

thread_local! {
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
const RELAXED: u32 = 2;

/// Defines calls. After `on` stands the device that serves each: most go to the current context, where
/// the objects of any other are unknown.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) on $ordinal:expr => |$device:pat_param| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            device::serve($ordinal, stringify!($name), |$device| {
                $body;
                Ok(())
            })
        }
    )*};
}

pub(crate) fn current() -> Option<usize> {
    CURRENT.get()
}

fn numbered(device: c_int) -> Option<usize> {
    Some(device as usize)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> u32 {
    version.write(std::env::var(VERSION_VARIABLE).map_or(12_090, |text| text.parse().unwrap()));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> u32 {
    count.write(device::count() as c_int);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_code: u32, text: Out<*const c_char>) -> u32 {
    text.write(c"refused by the stand-in driver".as_ptr());
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> u32 {
    context.write(current().map_or(0, |ordinal| handle(ordinal, 0)));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> u32 {
    CURRENT.set(owner(context));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> u32 {
    *mode = CAPTURE_MODE.replace(*mode);
    0
}

// Devices and contexts.
calls! {
    fn cuDeviceGet(out: Out<c_int>, ordinal: c_int) on numbered(ordinal) => |_| out.write(ordinal);
    fn cuDeviceGetName(out: *mut u8, len: c_int, ordinal: c_int) on numbered(ordinal) => |_| {
        require(len as usize > DEVICE_NAME.len(), "no room for the name")?;
        // SAFETY: the caller has room for `len` bytes.
        unsafe { out.copy_from(format!("{DEVICE_NAME}\0").as_ptr(), DEVICE_NAME.len() + 1) }
    };
    fn cuDeviceTotalMem_v2(out: Out<usize>, ordinal: c_int) on numbered(ordinal) => |device| {
        out.write(device.memory.spec.capacity_bytes)
    };
    fn cuDeviceGetAttribute(out: Out<c_int>, which: u32, ordinal: c_int) on numbered(ordinal) => |device| {
        const MULTIPROCESSOR_COUNT: u32 = 16;
        const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: u32 = 102;
        const GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: u32 = 110;
        out.write(match which {
            MULTIPROCESSOR_COUNT => 1,
            VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => device.memory.spec.granularity.is_some().into(),
            GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => device.memory.spec.has_rdma.into(),
            _ => 0,
        })
    };
    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, ordinal: c_int) on numbered(ordinal) => |device| {
        device.context_references += 1;
        out.write(handle(device.ordinal, 0))
    };
    fn cuDevicePrimaryCtxRelease_v2(ordinal: c_int) on numbered(ordinal) => |device| {
        device.context_references = device.context_references.checked_sub(1).ok_or("not retained")?
    };
    fn cuCtxSynchronize() on current() => |device| {
        let work = device.streams.all_work()?;
        device.wait_for(&work)
    };
}

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: u32,
    id: c_int,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    win32_metadata: usize,
    compression: u8,
    is_rdma_capable: u8,
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

impl Device {
    fn is_at(&self, location: &Location) -> Outcome {
        const DEVICE: u32 = 1;
        require(location.kind == DEVICE && location.id as usize == self.ordinal, "not the current device")
    }

    fn unsafe_call(&mut self) -> Outcome<&mut Self> {
        let is_allowed = CAPTURE_MODE.get() == RELAXED || self.streams.are_captures_relaxed();
        require(is_allowed, "a capture that is not relaxed forbids memory calls and queries")?;
        Ok(self)
    }

    fn may_block(&mut self) {
        if self.memory.spec.maps_block {
            self.run(|_| true);
        }
    }

    fn allocate(&mut self, kind: Kind, len: usize) -> Outcome<u64> {
        self.memory.allocate(kind, self.new_handle(), len, self.now)
    }

    fn free(&mut self, kind: Kind, address: u64) -> Outcome {
        self.memory.free(address, kind, &self.streams.seen)
    }

    fn synchronize(&mut self, stream: Handle) -> Outcome {
        let work = self.streams.work_on(stream)?;
        self.wait_for(&work);
        Ok(())
    }
}

// Memory.
calls! {
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) on current() => |device| {
        free.write(*total.write(device.memory.spec.capacity_bytes) - device.memory.held_bytes)
    };
    fn cuMemAlloc_v2(out: Out<u64>, len: usize) on current() => |device| {
        out.write(device.unsafe_call()?.allocate(Kind::Plain, len)?)
    };
    fn cuMemFree_v2(address: u64) on current() => |device| device.unsafe_call()?.free(Kind::Plain, address)?;
    fn cuMemAllocAsync(out: Out<u64>, len: usize, _stream: Handle) on current() => |device| {
        out.write(device.allocate(Kind::Plain, len)?)
    };
    fn cuMemFreeAsync(address: u64, stream: Handle) on current() => |device| {
        device.submit(stream, Work::Free(address))?
    };
    // The one pool keeps nothing.
    fn cuDeviceGetDefaultMemPool(out: Out<Handle>, ordinal: c_int) on numbered(ordinal) => |device| {
        out.write(handle(device.ordinal, 0))
    };
    fn cuMemPoolSetAttribute(pool: Handle, which: u32, _value: &u64) on owner(pool) => |_| {
        const RELEASE_THRESHOLD: u32 = 4;
        require(which == RELEASE_THRESHOLD, "only the release threshold is known")?
    };
    fn cuMemPoolTrimTo(pool: Handle, _keep: usize) on owner(pool) => |_| {};
    fn cuMemHostAlloc(out: Out<u64>, len: usize, _flags: u32) on current() => |device| {
        out.write(device.unsafe_call()?.allocate(Kind::Pinned, len)?)
    };
    fn cuMemFreeHost(address: u64) on current() => |device| device.unsafe_call()?.free(Kind::Pinned, address)?;
    fn cuMemGetAllocationGranularity(out: Out<usize>, of: &Properties, _which: u32) on current() => |device| {
        device.is_at(&of.location)?;
        out.write(device.memory.granularity()?)
    };
    fn cuMemAddressReserve(out: Out<u64>, len: usize, alignment: usize, _hint: u64, _flags: u64)
    on current() => |device| out.write(device.unsafe_call()?.memory.reserve(len, alignment)?);
    fn cuMemAddressFree(address: u64, len: usize) on current() => |device| {
        device.unsafe_call()?.memory.unreserve(address, len)?
    };
    fn cuMemCreate(out: Out<Handle>, len: usize, properties: &Properties, flags: u64) on current() => |device| {
        const PINNED: u32 = 1;
        require(properties.kind == PINNED && properties.handle_types == 0 && flags == 0, "odd properties")?;
        device.unsafe_call()?.is_at(&properties.location)?;
        require(properties.is_rdma_capable == 0 || device.memory.spec.has_rdma, "the device lacks RDMA")?;
        device.memory.create(*out.write(device.new_handle()), len)?;
        device.rdma_handles += u64::from(properties.is_rdma_capable)
    };
    fn cuMemRelease(physical: Handle) on current() => |device| device.unsafe_call()?.memory.release(physical)?;
    fn cuMemMap(address: u64, len: usize, offset: usize, physical: Handle, flags: u64) on current() => |device| {
        require(offset == 0 && flags == 0, "the offset and flags must be 0")?;
        device.unsafe_call()?.memory.map(address, len, physical)?
    };
    fn cuMemSetAccess(address: u64, len: usize, access: &Access, count: usize) on current() => |device| {
        const READ_WRITE: u32 = 3;
        require(count == 1 && access.flags == READ_WRITE, "only reading and writing by one device is known")?;
        device.unsafe_call()?.is_at(&access.location)?;
        device.may_block();
        device.memory.set_access(address, len, device.now)?
    };
    fn cuMemUnmap(address: u64, len: usize) on current() => |device| {
        device.unsafe_call()?.may_block();
        device.memory.unmap(address, len, &device.streams.seen)?
    };
}

// Streams and events.
calls! {
    fn cuStreamCreate(out: Out<Handle>, flags: u32) on current() => |device| {
        out.write(device.streams.create(device.ordinal, flags == 0))
    };
    fn cuStreamDestroy_v2(stream: Handle) on current() => |device| device.streams.destroy(stream)?;
    fn cuStreamSynchronize(stream: Handle) on current() => |device| device.synchronize(stream)?;
    fn cuStreamQuery(stream: Handle) on current() => |device| {
        let work = device.unsafe_call()?.streams.own_work(stream)?;
        device.streams.query(&work)?
    };
    fn cuEventCreate(out: Out<Handle>, _flags: u32) on current() => |device| {
        device.streams.create_event(*out.write(device.new_handle()))
    };
    fn cuEventDestroy_v2(event: Handle) on current() => |device| device.streams.destroy_event(event)?;
    fn cuEventRecord(event: Handle, stream: Handle) on current() => |device| {
        device.streams.record(event, stream, device.now)?
    };
    fn cuEventQuery(event: Handle) on owner(event) => |device| {
        device.unsafe_call()?;
        device.streams.query(&device.streams.work_before(event)?)?
    };
    fn cuEventSynchronize(event: Handle) on owner(event) => |device| {
        device.wait_for(&device.streams.work_before(event)?)
    };
}

// Copies.
calls! {
    fn cuMemsetD8Async(to: u64, value: u8, len: usize, stream: Handle) on current() => |device| {
        device.submit(stream, Work::Set { to, len, value })?
    };
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) on current() => |device| {
        device.submit(stream, Work::Copy { to, from, len })?
    };
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Handle) on current() => |device| {
        let work = if device.memory.is_pinned(from as u64) {
            Work::Copy { to, from: from as u64, len }
        } else {
            // SAFETY: the caller lends `len` bytes.
            Work::Store { to, bytes: unsafe { slice::from_raw_parts(from, len) }.to_vec() }
        };
        device.submit(stream, work)?
    };
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: Handle) on current() => |device| {
        if device.memory.is_pinned(to as u64) {
            return device.submit(stream, Work::Copy { to: to as u64, from, len });
        }
        device.submit(stream, Work::Fetch { from, len })?;
        device.synchronize(stream)?;
        // SAFETY: the caller lends `len` bytes, and that many were fetched.
        unsafe { to.copy_from(std::mem::take(&mut device.fetched)[..len].as_ptr(), len) }
    };
}

// Kernels.
calls! {
    fn cuModuleLoadData(out: Out<Handle>, text: *const c_char) on current() => |device| {
        // SAFETY: PTX ends in NUL.
        let kernels = ptx::module(&unsafe { CStr::from_ptr(text) }.to_string_lossy())?;
        device.modules.insert(*out.write(device.new_handle()), kernels)
    };
    fn cuModuleUnload(module: Handle) on current() => |device| {
        let kernels = device.modules.remove(&module).ok_or("no such module")?;
        let is_queued = |work: &Work| {
            matches!(work, Work::Kernel(launch) if kernels.values().any(|it| Arc::ptr_eq(it, &launch.kernel)))
        };
        require(!device.streams.queue.iter().any(|queued| is_queued(&queued.work)), "its kernels are queued")?;
        device.functions.retain(|_, (owner, _)| *owner != module)
    };
    fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) on owner(module) => |device| {
        // SAFETY: the name ends in NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let kernel = device.modules.get(&module).ok_or("no such module")?.get(&*name);
        let function = (module, kernel.ok_or(Refusal::Code(NOT_FOUND))?.clone());
        device.functions.insert(*out.write(device.new_handle()), function)
    };
    fn cuLaunchKernel(
        function: Handle, blocks: u32, grid_y: u32, grid_z: u32, threads: u32, block_y: u32, block_z: u32,
        _shared_bytes: u32, stream: Handle, arguments: *const *const u8, _extra: *const u8
    ) on current() => |device| {
        require(blocks > 0 && (1..=1024).contains(&threads), "no such grid")?;
        require([grid_y, grid_z, block_y, block_z] == [1; 4], "only grids of one dimension are known")?;
        let kernel = device.functions.get(&function).ok_or("no such function in this context")?.1.clone();
        let mut parameters = Vec::new();
        for (index, &(offset, size)) in kernel.parameters.iter().enumerate() {
            parameters.resize(offset, 0);
            // SAFETY: the caller passes a pointer to a value of each parameter's size.
            parameters.extend(unsafe { slice::from_raw_parts(*arguments.add(index), size) });
        }
        device.submit(stream, Work::Kernel(Launch { kernel, blocks, threads, parameters }))?
    };
}

// Graphs.
calls! {
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) on current() => |device| {
        device.streams.begin_capture(stream, device.now, mode == RELAXED)?
    };
    fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) on current() => |device| {
        let work = device.streams.end_capture(stream)?;
        device.graphs.insert(*out.write(device.new_handle()), work)
    };
    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) on current() => |device| {
        status.write(device.streams.capture_status(stream)?)
    };
    fn cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, _graph: usize, _nodes: usize, _count: usize
    ) on current() => |device| {
        status.write(device.streams.capture_status(stream)?);
        id.write(device.streams.capture_of(stream)?.unwrap_or(0))
    };
    fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) on current() => |device| {
        let work = device.graphs.get(&graph).ok_or("no such graph")?.clone();
        device.graphs.insert(*out.write(device.new_handle()), work)
    };
    fn cuGraphLaunch(graph: Handle, stream: Handle) on current() => |device| {
        require(device.streams.capture_of(stream)?.is_none(), "a launch cannot be captured")?;
        for node in device.graphs.get(&graph).ok_or("no such graph")?.clone() {
            device.streams.submit(stream, node.work, device.now, node.at)?;
        }
    };
    fn cuGraphDestroy(graph: Handle) on owner(graph) => |device| {
        device.graphs.remove(&graph).ok_or("no such graph")?
    };
    fn cuGraphExecDestroy(graph: Handle) on owner(graph) => |device| {
        device.graphs.remove(&graph).ok_or("no such graph")?
    };
}
