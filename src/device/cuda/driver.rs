//! The allocator's [`Driver`], on CUDA.

use cudarc::driver::sys;

use super::context::{Context, Event, call, is_default, or_exhausted, or_shut_down};
use super::guest::RawStream;
use crate::Result;
use crate::device::Driver;

/// Only the caching allocator ever holds one, so each call may rely on what [`Driver`] says of it.
#[derive(Debug)]
pub(crate) struct CudaDriver {
    context: Context,
    page_size: Option<usize>,
    capacity: usize,
    /// Whether handles can be made so that network cards may register them.
    has_rdma: bool,
}

impl CudaDriver {
    pub fn new(context: Context) -> Result<Self> {
        // Its name changed between versions of the bindings; its number did not.
        const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: u32 = 102;
        // SAFETY: the enum is a `u32`, and has this value in every version.
        let attribute = unsafe {
            std::mem::transmute::<u32, sys::CUdevice_attribute>(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
        };
        let mut capacity = 0;
        // SAFETY: `capacity` is a place for the answer.
        unsafe { call!(context, cuDeviceTotalMem_v2(&mut capacity, context.cudarc().cu_device())) }?;
        let mut driver = Self { context, page_size: None, capacity, has_rdma: false };
        if driver.context.attribute(attribute)? != 0 {
            let rdma = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
            driver.has_rdma = driver.context.attribute(rdma)? != 0;
            let (mut bytes, properties) = (0, driver.properties());
            let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            // SAFETY: both pointers are to locals of the right type.
            unsafe {
                call!(driver.context, cuMemGetAllocationGranularity(&mut bytes, &properties, minimum))
            }?;
            driver.page_size = Some(bytes).filter(|bytes| bytes.is_power_of_two());
        }
        Ok(driver)
    }

    fn location(&self) -> sys::CUmemLocation {
        let fields =
            [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, self.context.cudarc().cu_device()];
        // SAFETY: in every version it is a kind and a device number, though 13.2 put the latter in a union.
        unsafe { std::mem::transmute(fields) }
    }

    fn properties(&self) -> sys::CUmemAllocationProp {
        let mut properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: self.location(),
            // SAFETY: zero is a value of every field, and asks for no sharing and no compression.
            ..unsafe { std::mem::zeroed() }
        };
        properties.allocFlags.gpuDirectRDMACapable = self.has_rdma.into();
        properties
    }

    /// The allocator names no stream of its own captures, so this would be someone else's.
    fn unless_captured(&self, stream: &RawStream, call: impl FnOnce() -> Result<()>) -> Result<bool> {
        if self.context.is_capturing(stream)? { Ok(false) } else { call().map(|()| true) }
    }
}

impl Driver for CudaDriver {
    type Stream = RawStream;
    type Event = Event;
    type Handle = sys::CUmemGenericAllocationHandle;

    fn page_bytes(&self) -> Option<usize> {
        self.page_size
    }

    fn capacity_bytes(&self) -> Option<usize> {
        Some(self.capacity)
    }

    fn allocate_segment(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` is a place for the answer.
        or_exhausted(unsafe { call!(self.context, cuMemAlloc_v2(&mut address, bytes)) }).map(|()| address)
    }

    fn free_segment(&self, address: u64) -> Result<()> {
        // SAFETY: the segment is the allocator's, and no work uses it.
        or_shut_down(unsafe { call!(self.context, cuMemFree_v2(address)) })
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<u64> {
        let (mut address, alignment) = (0, self.page_size.unwrap_or(0));
        // SAFETY: `address` is a place for the answer.
        or_exhausted(unsafe {
            call!(self.context, cuMemAddressReserve(&mut address, bytes, alignment, 0, 0))
        })
        .map(|()| address)
    }

    fn free_addresses(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the range is the allocator's, and nothing is mapped in it.
        or_shut_down(unsafe { call!(self.context, cuMemAddressFree(address, bytes)) })
    }

    fn create_handle(&self, bytes: usize) -> Result<Self::Handle> {
        let (mut handle, properties) = (0, self.properties());
        // SAFETY: both pointers are to locals of the right type.
        or_exhausted(unsafe { call!(self.context, cuMemCreate(&mut handle, bytes, &properties, 0)) })
            .map(|()| handle)
    }

    fn release_handle(&self, handle: Self::Handle) -> Result<()> {
        // SAFETY: the handle is the allocator's, and is mapped nowhere.
        or_shut_down(unsafe { call!(self.context, cuMemRelease(handle)) })
    }

    fn map(&self, address: u64, handle: Self::Handle, bytes: usize) -> Result<()> {
        // SAFETY: the addresses and the handle are the allocator's.
        or_exhausted(unsafe { call!(self.context, cuMemMap(address, bytes, 0, handle, 0)) })
    }

    fn set_access(&self, address: u64, bytes: usize) -> Result<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        // SAFETY: the range is the allocator's, and `access` is the one description announced.
        or_exhausted(unsafe { call!(self.context, cuMemSetAccess(address, bytes, &access, 1)) })
    }

    fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the mapping is the allocator's, and no work uses it.
        or_shut_down(unsafe { call!(self.context, cuMemUnmap(address, bytes)) })
    }

    fn is_idle(&self, stream: &RawStream) -> Result<bool> {
        // Only an event on the default stream is sure to cover the per-thread streams too.
        Ok(!is_default(stream) && !self.context.is_capturing(stream)? && self.context.is_idle(stream)?)
    }

    fn create_event(&self) -> Result<Event> {
        Event::new(&self.context)
    }

    fn record_event(&self, event: &mut Event, stream: &RawStream) -> Result<bool> {
        // Asked again, since an event in a capture that another thread has just begun could never be queried.
        Ok(self.unless_captured(stream, || event.record(stream))? && !self.context.is_capturing(stream)?)
    }

    fn is_complete(&self, event: &Event) -> Result<bool> {
        event.is_complete()
    }

    fn stream_wait(&self, stream: &RawStream, event: &Event) -> Result<bool> {
        self.unless_captured(stream, || event.hold_back(stream))
    }

    fn host_wait(&self, event: &Event) -> Result<()> {
        event.wait()
    }

    fn synchronize(&self) -> Result<()> {
        or_shut_down(self.context.synchronize())
    }
}
