//! The address space, and the contract of the calls that change it.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr;

use crate::clock::{Clock, Moment};
use crate::control::Spec;
use crate::device::Handle;
use crate::pages::{Bytes, GARBAGE, History};
use crate::status::{OUT_OF_MEMORY, Outcome, Refusal, require};

/// Above every address of the host, which shares the address space through pinned memory.
const FIRST_ADDRESS: u64 = 1 << 48;
const ADDRESSES_PER_DEVICE: u64 = 1 << 42;
const PLAIN_ALIGNMENT: usize = 512;
const PINNED_ALIGNMENT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// By `cuMemMap`.
    Mapped,
    /// By `cuMemAlloc`.
    Plain,
    /// By `cuMemHostAlloc`.
    Pinned,
}

#[derive(Debug)]
struct Mapping {
    kind: Kind,
    len: usize,
    physical: Handle,
    /// Since when it may be used.
    accessible_at: Option<u64>,
    used_by: Clock,
}

#[derive(Debug)]
struct Physical {
    len: usize,
    /// `None` for pinned memory, whose bytes are at its address.
    bytes: Option<Bytes>,
    history: History,
    mappings: usize,
    released: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Memory {
    pub spec: Spec,
    unused: Range<u64>,
    reserved: BTreeMap<u64, usize>,
    mappings: BTreeMap<u64, Mapping>,
    physical: HashMap<Handle, Physical>,
    pub held_bytes: usize,
    pub pinned_bytes: usize,
}

impl Memory {
    pub fn new(ordinal: usize, spec: Spec) -> Self {
        let first = FIRST_ADDRESS + ordinal as u64 * ADDRESSES_PER_DEVICE;
        Self { spec, unused: first..first + ADDRESSES_PER_DEVICE, ..Self::default() }
    }

    pub fn ranges(&self) -> usize {
        self.reserved.len()
    }

    pub fn granularity(&self) -> Outcome<usize> {
        self.spec.granularity.ok_or("the device lacks virtual memory management".into())
    }

    fn whole_pages(&self, address: u64, len: usize) -> Outcome {
        let page = self.granularity()?;
        require(len > 0, "zero bytes")?;
        require(len.is_multiple_of(page) && address.is_multiple_of(page as u64), "not whole pages")
    }

    fn addresses(&mut self, len: usize, alignment: usize) -> Outcome<u64> {
        let start = self.unused.start.next_multiple_of(alignment as u64);
        let end = start.checked_add(len as u64).filter(|&end| end <= self.unused.end);
        self.unused.start = end.ok_or(Refusal::Code(OUT_OF_MEMORY))?;
        Ok(start)
    }

    pub fn reserve(&mut self, len: usize, alignment: usize) -> Outcome<u64> {
        self.whole_pages(0, len)?;
        let address = self.addresses(len, alignment.max(self.granularity()?))?;
        self.reserved.insert(address, len);
        Ok(address)
    }

    pub fn unreserve(&mut self, address: u64, len: usize) -> Outcome {
        require(self.reserved.get(&address) == Some(&len), "not the pointer and size that were reserved")?;
        require(self.mappings.range(address..address + len as u64).next().is_none(), "still mapped")?;
        self.reserved.remove(&address);
        Ok(())
    }

    pub fn create(&mut self, handle: Handle, len: usize) -> Outcome {
        self.whole_pages(0, len)?;
        self.hold(handle, len)
    }

    fn hold(&mut self, handle: Handle, len: usize) -> Outcome {
        if len > self.spec.capacity_bytes - self.held_bytes {
            return Err(Refusal::Code(OUT_OF_MEMORY));
        }
        self.held_bytes += len;
        self.physical.insert(handle, Physical::new(len, Some(Bytes::new(len))));
        Ok(())
    }

    fn unreleased(&mut self, handle: Handle) -> Outcome<&mut Physical> {
        let physical = self.physical.get_mut(&handle).filter(|physical| !physical.released);
        physical.ok_or("the allocation handle is released, or of another device".into())
    }

    pub fn release(&mut self, handle: Handle) -> Outcome {
        self.unreleased(handle)?.released = true;
        self.collect(handle);
        Ok(())
    }

    fn collect(&mut self, handle: Handle) {
        let Physical { len, mappings: 0, released: true, ref bytes, .. } = self.physical[&handle] else {
            return;
        };
        *if bytes.is_some() { &mut self.held_bytes } else { &mut self.pinned_bytes } -= len;
        self.physical.remove(&handle);
    }

    pub fn map(&mut self, address: u64, len: usize, handle: Handle) -> Outcome {
        self.whole_pages(address, len)?;
        let end = address + len as u64;
        let range = self.reserved.range(..=address).next_back();
        require(range.is_some_and(|(start, &len)| end <= start + len as u64), "outside a reserved range")?;
        let before = self.mappings.range(..end).next_back();
        require(before.is_none_or(|(start, old)| start + old.len as u64 <= address), "already mapped")?;
        require(self.unreleased(handle)?.len == len, "not the size of the allocation")?;
        self.attach(address, Kind::Mapped, handle, None);
        Ok(())
    }

    fn attach(&mut self, address: u64, kind: Kind, handle: Handle, accessible_at: Option<u64>) {
        let physical = self.physical.get_mut(&handle).unwrap();
        physical.mappings += 1;
        physical.released = kind != Kind::Mapped;
        let (len, used_by) = (physical.len, Clock::default());
        self.mappings.insert(address, Mapping { kind, len, physical: handle, accessible_at, used_by });
    }

    /// The mappings that make up exactly this range.
    fn tiles(&self, address: u64, len: usize) -> Outcome<Vec<u64>> {
        self.whole_pages(address, len)?;
        let (mut starts, mut at) = (Vec::new(), address);
        while at < address + len as u64 {
            let mapping = self.mappings.get(&at).filter(|mapping| mapping.kind == Kind::Mapped);
            starts.push(at);
            at += mapping.ok_or("no mapping starts here")?.len as u64;
        }
        require(at == address + len as u64, "part of a mapping")?;
        Ok(starts)
    }

    pub fn set_access(&mut self, address: u64, len: usize, now: u64) -> Outcome {
        for start in self.tiles(address, len)? {
            self.mappings.get_mut(&start).unwrap().accessible_at.get_or_insert(now);
        }
        Ok(())
    }

    pub fn unmap(&mut self, address: u64, len: usize, seen: &Clock) -> Outcome {
        self.tiles(address, len)?.into_iter().try_for_each(|start| self.free(start, Kind::Mapped, seen))
    }

    pub fn allocate(&mut self, kind: Kind, handle: Handle, len: usize, now: u64) -> Outcome<u64> {
        require(len > 0, "zero bytes")?;
        let address = if kind == Kind::Pinned {
            self.pin(handle, len).ok_or(Refusal::Code(OUT_OF_MEMORY))?
        } else {
            let address = self.addresses(len, PLAIN_ALIGNMENT)?;
            self.hold(handle, len)?;
            address
        };
        self.attach(address, kind, handle, Some(now));
        Ok(address)
    }

    /// The host is taken to be able to pin as much as the device holds.
    fn pin(&mut self, handle: Handle, len: usize) -> Option<u64> {
        self.spec.capacity_bytes.checked_sub(self.pinned_bytes)?.checked_sub(len)?;
        // SAFETY: `allocate` refused zero bytes.
        let start =
            ptr::NonNull::new(unsafe { alloc::alloc(Layout::from_size_align(len, PINNED_ALIGNMENT).ok()?) })?;
        // SAFETY: these are the bytes just allocated.
        unsafe { start.write_bytes(GARBAGE, len) };
        self.pinned_bytes += len;
        self.physical.insert(handle, Physical::new(len, None));
        Some(start.as_ptr().expose_provenance() as u64)
    }

    /// Work that is still queued on these addresses is caught when it runs.
    pub fn free(&mut self, address: u64, kind: Kind, seen: &Clock) -> Outcome {
        let mapping = self.mappings.get(&address).filter(|mapping| mapping.kind == kind);
        let &Mapping { len, physical, ref used_by, .. } = mapping.ok_or("not allocated here")?;
        require(seen.covers(used_by), "unmapped before the host saw its work finish")?;
        if kind == Kind::Pinned {
            // SAFETY: `pin` allocated it with this layout, and its mapping goes now.
            unsafe { alloc::dealloc(host(address), Layout::from_size_align(len, PINNED_ALIGNMENT).unwrap()) };
        }
        self.mappings.remove(&address);
        self.physical.get_mut(&physical).unwrap().mappings -= 1;
        self.collect(physical);
        Ok(())
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        let mapping = self.mappings.range(..=address).next_back();
        mapping.is_some_and(|(start, mapping)| {
            mapping.kind == Kind::Pinned && address - start < mapping.len as u64
        })
    }

    /// Visits each mapping under a range with its memory, the offset in that, and its part of the range.
    fn pieces(
        &mut self,
        address: u64,
        len: usize,
        moment: &Moment,
        mut visit: impl FnMut(&mut Physical, usize, Range<usize>) -> Outcome,
    ) -> Outcome {
        let mut done = 0;
        while done < len {
            let at = address + done as u64;
            let found = self.mappings.range_mut(..=at).next_back();
            let found = found.filter(|(start, mapping)| at - **start < mapping.len as u64);
            let (start, mapping) = found.ok_or_else(|| format!("{at:#x} is unmapped"))?;
            let accessible_at = mapping.accessible_at.ok_or("access was not set")?;
            require(accessible_at < moment.named_at, "the address was unmapped under queued work")?;
            mapping.used_by.add(moment.tick);
            let offset = (at - start) as usize;
            let part = done..len.min(done + mapping.len - offset);
            done = part.end;
            visit(self.physical.get_mut(&mapping.physical).unwrap(), offset, part)?;
        }
        Ok(())
    }

    /// Checks an access against earlier ones, and remembers it.
    pub fn touch(&mut self, address: u64, len: usize, writes: bool, moment: &Moment) -> Outcome {
        self.pieces(address, len, moment, |physical, offset, part| {
            physical.history.note(offset..offset + part.len(), writes, moment)
        })
    }

    /// Reads, and leaves [`Self::touch`] to the caller.
    pub fn load(&mut self, address: u64, out: &mut [u8], moment: &Moment) -> Outcome {
        self.pieces(address, out.len(), moment, |physical, offset, part| {
            let (from, out) = (host(address + part.start as u64), &mut out[part]);
            match &physical.bytes {
                Some(bytes) => bytes.read(offset, out),
                // SAFETY: the part is inside pinned memory that is still allocated.
                None => unsafe { from.copy_to(out.as_mut_ptr(), out.len()) },
            }
            Ok(())
        })
    }

    /// Writes, and leaves [`Self::touch`] to the caller.
    pub fn store(&mut self, address: u64, new: &[u8], moment: &Moment) -> Outcome {
        self.pieces(address, new.len(), moment, |physical, offset, part| {
            let (to, new) = (host(address + part.start as u64), &new[part]);
            match &mut physical.bytes {
                Some(bytes) => bytes.write(offset, new),
                // SAFETY: the part is inside pinned memory that is still allocated.
                None => unsafe { to.copy_from(new.as_ptr(), new.len()) },
            }
            Ok(())
        })
    }

    /// As [`Self::touch`], for a copy or a memset, which must stay in one allocation or reserved range.
    fn touch_one(&mut self, address: u64, len: usize, writes: bool, moment: &Moment) -> Outcome {
        let mut later =
            self.mappings.range(address..address + len as u64).filter(|(start, _)| **start > address);
        let is_one = later.all(|(start, it)| it.kind == Kind::Mapped && !self.reserved.contains_key(start));
        require(is_one, "the bytes are of two allocations")?;
        self.touch(address, len, writes, moment)
    }

    pub fn read(&mut self, address: u64, out: &mut [u8], moment: &Moment) -> Outcome {
        self.touch_one(address, out.len(), false, moment)?;
        self.load(address, out, moment)
    }

    pub fn write(&mut self, address: u64, new: &[u8], moment: &Moment) -> Outcome {
        self.touch_one(address, new.len(), true, moment)?;
        self.store(address, new, moment)
    }

    pub fn set(&mut self, address: u64, len: usize, value: u8, moment: &Moment) -> Outcome {
        self.touch_one(address, len, true, moment)?;
        self.pieces(address, len, moment, |physical, offset, part| {
            physical.bytes.as_mut().ok_or("not device memory")?.set(offset, part.len(), value);
            Ok(())
        })
    }
}

impl Physical {
    fn new(len: usize, bytes: Option<Bytes>) -> Self {
        Self { len, bytes, history: History::default(), mappings: 0, released: false }
    }
}

fn host(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}
