//! A driver that keeps the device's contract strictly, and notes every breach. The fuzzer uses it too.
//!
//! Order is tracked with vector clocks, so a race is a breach whether or not this run would have
//! hit it. Work finishes only when the test says so, or when the host waits for it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use tensorheap::device::{Access, Driver};
use tensorheap::{Error, OutOfMemory, Result};

pub const PAGE: usize = 2 << 20;
/// Streams are the numbers below this, and a number comes back after its stream has died.
pub const STREAMS: usize = 32;

/// For each stream, a count of its work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock([u32; STREAMS]);

impl Clock {
    fn join(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = other.max(*own));
    }

    fn covers(&self, work: &Work) -> bool {
        self.0[work.stream] >= work.number
    }
}

struct Work {
    stream: usize,
    number: u32,
    access: Access,
    addresses: Range<u64>,
    memory: Vec<Range<u64>>,
}

#[derive(Clone, Copy)]
struct Mapping {
    handle: u64,
    end: u64,
    is_accessible: bool,
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

#[derive(Default)]
pub struct Device {
    pub capacity: usize,
    pub held_bytes: usize,
    /// Every call but those that only ask for a figure.
    pub calls: usize,
    pub memory_calls: usize,
    /// How many bytes of addresses can be reserved at once, if they are scarce.
    pub address_space: Option<usize>,
    pub host_waits: usize,
    pub unmaps: usize,
    /// The numbers of the calls that fail.
    pub faults: Range<usize>,
    pub faults_are_exhaustion: bool,
    /// Streams on which no call is allowed: dead, or being captured.
    pub closed: BTreeSet<usize>,
    /// Streams that someone else is capturing.
    pub refusing: BTreeSet<usize>,
    breaches: Vec<String>,
    used_addresses: u64,
    segments: BTreeMap<u64, usize>,
    reservations: BTreeMap<u64, usize>,
    /// Their sizes. A handle is named by a range of addresses of its own, which stands for its physical bytes.
    handles: BTreeMap<u64, usize>,
    mappings: BTreeMap<u64, Mapping>,
    /// What comes before each stream's next work.
    queued: [Clock; STREAMS],
    /// Each stream's last work, and what comes before that.
    last_work: [Clock; STREAMS],
    finished: Clock,
    /// What the host knows to have finished.
    seen: Clock,
    work: Vec<Work>,
}

impl Device {
    /// The physical bytes behind some addresses.
    pub fn resolve(&mut self, addresses: &Range<u64>) -> Vec<Range<u64>> {
        if addresses.is_empty() || encloses(&self.segments, addresses) {
            return vec![addresses.clone()];
        }
        let (mut memory, mut at) = (Vec::new(), addresses.start);
        while at < addresses.end {
            let below = self.mappings.range(..=at).next_back();
            let Some((&start, &Mapping { handle, end, .. })) =
                below.filter(|(_, it)| at < it.end && it.is_accessible)
            else {
                self.require(false, "use of an address that is not accessible");
                break;
            };
            memory.push(handle + (at - start)..handle + (end.min(addresses.end) - start));
            at = end;
        }
        memory
    }

    /// Queues work on a stream.
    pub fn launch(&mut self, stream: usize, addresses: Range<u64>, access: Access) {
        let memory = self.resolve(&addresses);
        let seen = self.seen;
        self.work.retain(|work| !seen.covers(work));
        self.queued[stream].0[stream] += 1;
        let before = self.queued[stream];
        self.last_work[stream] = before;
        let races = self.work.iter().any(|other| {
            !before.covers(other)
                && access.max(other.access) == Access::Write
                && other.memory.iter().any(|theirs| memory.iter().any(|ours| overlap(ours, theirs)))
        });
        self.require(!races, "work races with work on another stream");
        self.work.push(Work { stream, number: before.0[stream], access, addresses, memory });
    }

    /// Lets all that is queued on a stream run, and all that it waits for.
    pub fn finish(&mut self, stream: usize) {
        self.finished.join(self.queued[stream]);
    }

    pub fn assert_no_breach(&self) {
        assert!(self.breaches.is_empty(), "{:?}", self.breaches);
    }

    pub fn assert_holds_nothing(&self) {
        self.assert_no_breach();
        assert_eq!((self.held_bytes, self.mappings.len(), self.reservations.len()), (0, 0, 0));
    }

    fn require(&mut self, holds: bool, breach: &str) {
        if !holds {
            self.breaches.push(format!("call {}: {breach}", self.calls));
        }
    }

    fn require_idle(&mut self, addresses: Range<u64>) {
        let is_busy = |work: &Work| !self.seen.covers(work) && overlap(&work.addresses, &addresses);
        self.require(!self.work.iter().any(is_busy), "memory is taken away under queued work");
    }

    fn fresh_addresses(&mut self, bytes: usize) -> u64 {
        self.require(bytes > 0, "zero bytes");
        // Ranges touch, as a real driver's may.
        let address = PAGE as u64 + self.used_addresses;
        self.used_addresses += bytes.next_multiple_of(PAGE) as u64;
        address
    }

    fn create(&mut self, bytes: usize) -> Result<u64> {
        if bytes > self.capacity - self.held_bytes {
            return Err(OutOfMemory::default().into());
        }
        self.held_bytes += bytes;
        Ok(self.fresh_addresses(bytes))
    }

    fn query(&mut self, clock: Clock) -> bool {
        let is_complete = clock.0.iter().zip(self.finished.0).all(|(&needed, done)| needed <= done);
        if is_complete {
            self.observe(clock);
        }
        is_complete
    }

    fn observe(&mut self, clock: Clock) {
        self.finished.join(clock);
        self.seen.join(clock);
    }
}

fn encloses(ranges: &BTreeMap<u64, usize>, addresses: &Range<u64>) -> bool {
    let below = ranges.range(..=addresses.start).next_back();
    below.is_some_and(|(start, &bytes)| addresses.end <= start + bytes as u64)
}

#[derive(Clone)]
pub struct Strict {
    page: Option<usize>,
    device: Arc<Mutex<Device>>,
}

impl Strict {
    pub fn new(page: Option<usize>, capacity: usize) -> Self {
        Self { page, device: Arc::new(Mutex::new(Device { capacity, ..Device::default() })) }
    }

    pub fn device(&self) -> MutexGuard<'_, Device> {
        self.device.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn is_pages(&self, bytes: u64) -> bool {
        self.page.is_some_and(|page| bytes.is_multiple_of(page as u64))
    }

    fn call(&self) -> Result<MutexGuard<'_, Device>> {
        let mut device = self.device();
        device.calls += 1;
        match device.faults.contains(&device.calls) {
            true if device.faults_are_exhaustion => Err(OutOfMemory::default().into()),
            true => Err(Error::other("injected fault")),
            false => Ok(device),
        }
    }

    fn memory_call(&self) -> Result<MutexGuard<'_, Device>> {
        self.device().memory_calls += 1;
        self.call()
    }

    fn stream_call(&self, stream: usize) -> Result<MutexGuard<'_, Device>> {
        let mut device = self.call()?;
        let is_open = !device.closed.contains(&stream);
        device.require(is_open, "a call names a dead or captured stream");
        Ok(device)
    }
}

impl Driver for Strict {
    type Stream = usize;
    type Event = Clock;
    type Handle = u64;

    fn page_bytes(&self) -> Option<usize> {
        self.page
    }

    fn allocate_segment(&self, bytes: usize) -> Result<u64> {
        let mut device = self.memory_call()?;
        let address = device.create(bytes)?;
        device.segments.insert(address, bytes);
        Ok(address)
    }

    fn free_segment(&self, address: u64) -> Result<()> {
        let mut device = self.memory_call()?;
        let bytes = device.segments.remove(&address).unwrap_or(0);
        device.require(bytes > 0, "free of something that is no segment");
        device.require_idle(address..address + bytes as u64);
        device.held_bytes -= bytes;
        Ok(())
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<u64> {
        let mut device = self.memory_call()?;
        device.require(self.is_pages(bytes as u64), "a reservation is not in pages");
        if device
            .address_space
            .is_some_and(|space| device.reservations.values().sum::<usize>() + bytes > space)
        {
            return Err(OutOfMemory::default().into());
        }
        let address = device.fresh_addresses(bytes);
        device.reservations.insert(address, bytes);
        Ok(address)
    }

    fn free_addresses(&self, address: u64, bytes: usize) -> Result<()> {
        let mut device = self.memory_call()?;
        let is_whole = device.reservations.remove(&address) == Some(bytes);
        let is_empty = device.mappings.range(address..address + bytes as u64).next().is_none();
        device.require(is_whole && is_empty, "free of something that is no empty reservation");
        Ok(())
    }

    fn create_handle(&self, bytes: usize) -> Result<u64> {
        let mut device = self.memory_call()?;
        device.require(self.is_pages(bytes as u64), "a handle is not in pages");
        let handle = device.create(bytes)?;
        device.handles.insert(handle, bytes);
        Ok(handle)
    }

    fn release_handle(&self, handle: u64) -> Result<()> {
        let mut device = self.memory_call()?;
        let bytes = device.handles.remove(&handle).unwrap_or(0);
        let is_loose = bytes > 0 && device.mappings.values().all(|it| it.handle != handle);
        device.require(is_loose, "release of a handle that is gone or still mapped");
        device.held_bytes -= bytes;
        Ok(())
    }

    fn map(&self, address: u64, handle: u64, bytes: usize) -> Result<()> {
        let mut device = self.memory_call()?;
        let end = address + bytes as u64;
        let is_valid = self.is_pages(address)
            && encloses(&device.reservations, &(address..end))
            && device.handles.get(&handle) == Some(&bytes)
            && device.mappings.range(..end).next_back().is_none_or(|(_, below)| below.end <= address);
        device.require(is_valid, "a mapping is misplaced, or not of a whole handle");
        device.mappings.insert(address, Mapping { handle, end, is_accessible: false });
        Ok(())
    }

    fn set_access(&self, address: u64, bytes: usize) -> Result<()> {
        let mut device = self.memory_call()?;
        let mut opened = address;
        for (&start, mapping) in device.mappings.range_mut(address..address + bytes as u64) {
            mapping.is_accessible = true;
            opened += mapping.end - start;
        }
        let is_whole =
            device.mappings.range(..opened).next_back().is_some_and(|(_, last)| last.end == opened);
        device.require(
            bytes > 0 && is_whole && opened == address + bytes as u64,
            "access is not set on whole mappings",
        );
        Ok(())
    }

    fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        let mut device = self.memory_call()?;
        let was_mapped = device.mappings.remove(&address).is_some_and(|it| it.end == address + bytes as u64);
        device.require(was_mapped, "unmap of what is not one mapping");
        device.require_idle(address..address + bytes as u64);
        device.unmaps += 1;
        Ok(())
    }

    /// A wait does not count as work.
    fn is_idle(&self, &stream: &usize) -> Result<bool> {
        let mut device = self.stream_call(stream)?;
        let work = device.last_work[stream];
        Ok(!device.refusing.contains(&stream) && device.query(work))
    }

    fn create_event(&self) -> Result<Clock> {
        self.call().map(|_| Clock::default())
    }

    fn record_event(&self, event: &mut Clock, &stream: &usize) -> Result<bool> {
        let device = self.stream_call(stream)?;
        Ok((!device.refusing.contains(&stream)).then(|| *event = device.queued[stream]).is_some())
    }

    fn is_complete(&self, event: &Clock) -> Result<bool> {
        Ok(self.call()?.query(*event))
    }

    fn stream_wait(&self, &stream: &usize, event: &Clock) -> Result<bool> {
        let mut device = self.stream_call(stream)?;
        Ok((!device.refusing.contains(&stream)).then(|| device.queued[stream].join(*event)).is_some())
    }

    fn host_wait(&self, event: &Clock) -> Result<()> {
        let mut device = self.call()?;
        device.host_waits += 1;
        device.observe(*event);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        let mut device = self.call()?;
        device.host_waits += 1;
        device.queued.into_iter().for_each(|clock| device.observe(clock));
        Ok(())
    }
}
