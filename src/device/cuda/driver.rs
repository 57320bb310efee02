//! The allocator's [`Driver`], on CUDA.

use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};

use super::context::{Context, Event, call, or_exhausted, or_shut_down};
use super::stream::is_default;
use crate::device::Driver;
use crate::{Error, Result};

/// Only the caching allocator ever holds one, so each call may rely on what [`Driver`] says of it.
#[derive(Debug)]
pub(crate) struct CudaDriver {
    context: Context,
    page_size: Option<usize>,
    capacity: usize,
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
        unsafe { call!(context, cuDeviceTotalMem_v2(&mut capacity, context.0.cu_device())) }?;
        let mut driver = Self { context, page_size: None, capacity };
        if driver.context.attribute(attribute)? != 0 {
            let (mut bytes, properties) = (0, driver.page_properties());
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
        let fields = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, self.context.0.cu_device()];
        // SAFETY: in every version it is a kind and a device number, though 13.2 put the latter in a union.
        unsafe { std::mem::transmute(fields) }
    }

    fn page_properties(&self) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: self.location(),
            // SAFETY: zero is a value of every field, and asks for no sharing and no compression.
            ..unsafe { std::mem::zeroed() }
        }
    }

    fn page_len(&self) -> usize {
        self.page_size.unwrap_or(0)
    }
}

/// An event that is complete at once on an idle stream.
///
/// The allocator records when it needs to know, and asks straight away. A plain event takes a trip to the
/// device, so finished work would look busy just when it should be preferred.
#[derive(Debug)]
pub(crate) struct Mark {
    event: Event,
    was_idle: bool,
}

impl Mark {
    fn recorded(&self) -> Option<&Event> {
        (!self.was_idle).then_some(&self.event)
    }
}

impl Driver for CudaDriver {
    type Stream = Arc<CudaStream>;
    type Event = Mark;
    type Page = sys::CUmemGenericAllocationHandle;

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
        let (mut address, alignment) = (0, self.page_len());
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

    fn create_page(&self) -> Result<Self::Page> {
        let (mut page, properties) = (0, self.page_properties());
        // SAFETY: both pointers are to locals of the right type.
        or_exhausted(unsafe { call!(self.context, cuMemCreate(&mut page, self.page_len(), &properties, 0)) })
            .map(|()| page)
    }

    fn release_page(&self, page: Self::Page) -> Result<()> {
        // SAFETY: the page is the allocator's, and is mapped nowhere.
        or_shut_down(unsafe { call!(self.context, cuMemRelease(page)) })
    }

    fn map(&self, address: u64, page: Self::Page) -> Result<()> {
        // SAFETY: the address and the page are the allocator's.
        or_exhausted(unsafe { call!(self.context, cuMemMap(address, self.page_len(), 0, page, 0)) })
    }

    fn set_access(&self, address: u64, bytes: usize) -> Result<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        // SAFETY: the range is the allocator's, and `access` is the one description announced.
        or_exhausted(unsafe { call!(self.context, cuMemSetAccess(address, bytes, &access, 1)) })
    }

    fn unmap(&self, address: u64) -> Result<()> {
        // SAFETY: the mapping is the allocator's, and no work uses it.
        or_shut_down(unsafe { call!(self.context, cuMemUnmap(address, self.page_len())) })
    }

    fn create_event(&self) -> Result<Mark> {
        Ok(Mark { event: Event::new(&self.context)?, was_idle: true })
    }

    fn record_event(&self, mark: &mut Mark, stream: &Self::Stream) -> Result<()> {
        // The allocator knows only our own captures. In any other, the event would never complete.
        if self.context.is_capturing(stream)? {
            return Err(unknown_capture());
        }
        // Only an event on the default stream is sure to cover the per-thread streams too.
        let was_idle = !is_default(stream) && self.context.is_idle(stream)?;
        if !was_idle {
            mark.event.record(stream)?;
        }
        mark.was_idle = was_idle;
        Ok(())
    }

    fn is_complete(&self, mark: &Mark) -> Result<bool> {
        mark.recorded().map_or(Ok(true), Event::is_complete)
    }

    fn stream_wait(&self, stream: &Self::Stream, mark: &Mark) -> Result<()> {
        mark.recorded().map_or(Ok(()), |event| event.hold_back(stream))
    }

    fn host_wait(&self, mark: &Mark) -> Result<()> {
        mark.recorded().map_or(Ok(()), Event::wait)
    }

    fn synchronize(&self) -> Result<()> {
        or_shut_down(self.context.synchronize())
    }
}

pub(super) fn unknown_capture() -> Error {
    Error::InvalidArgument("a stream is being captured outside `Stream::capture` and `Capture::fork`".into())
}
