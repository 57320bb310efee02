//! Replaying an allocation trace through the device allocator, on a device that only keeps books.

use std::collections::{BTreeMap, VecDeque};

use super::pytorch::Calls;
use super::{AllocTrace, Event, saturate};
use crate::device::{Access, Block, CachingAllocator, SimulatedDriver, SimulatedOptions, StreamHandle};
use crate::{Error, Result};

/// A miss looks at every stream, so a trace with more is refused.
const MAX_STREAMS: usize = 1024;
/// Each handle of the device takes a record on the host, so a larger device is simulated as this one.
const MAX_CAPACITY: u64 = 16 << 40;

/// How [`AllocTrace::simulate`] runs.
///
/// ```
/// use tensorheap::trace::{AllocTrace, SimulationOptions};
///
/// let trace = AllocTrace::read("event,id,bytes\nalloc,0,5000000\n".as_bytes())?;
/// let options = SimulationOptions::new().capacity_bytes(4_000_000);
/// assert!(matches!(trace.simulate(&options), Err(tensorheap::Error::OutOfMemory(_))));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SimulationOptions {
    capacity_bytes: Option<u64>,
    repeat: u64,
    plain_segments: bool,
}

impl SimulationOptions {
    /// The defaults: one run, on a device of 4 TiB that can map pages.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device's memory. More than 16 TiB counts as that.
    pub fn capacity_bytes(self, bytes: impl Into<Option<u64>>) -> Self {
        Self { capacity_bytes: bytes.into(), ..self }
    }

    /// How many more times the last step runs. What a step leaves live is freed in the next: where
    /// the trace's last step frees an older block of that size and stream, or else at its end.
    ///
    /// ```
    /// # use tensorheap::trace::{AllocTrace, SimulationOptions};
    /// # let trace = AllocTrace::read("event,id,bytes\nstep,,\nalloc,0,5000000\nfree,0,\n".as_bytes())?;
    /// assert_eq!(trace.simulate(&SimulationOptions::new().repeat(2))?.steps, 3);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn repeat(self, repeat: u64) -> Self {
        Self { repeat, ..self }
    }

    /// Whether to simulate a device that cannot map pages.
    ///
    /// ```
    /// # use tensorheap::trace::{AllocTrace, SimulationOptions};
    /// # let trace = AllocTrace::read("event,id,bytes\nstep,,\nalloc,0,5000000\nfree,0,\n".as_bytes())?;
    /// assert_eq!(trace.simulate(&SimulationOptions::new().plain_segments(true))?.driver_calls, 1);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn plain_segments(self, plain_segments: bool) -> Self {
        Self { plain_segments, ..self }
    }
}

/// What a trace cost on the simulated device, repeats included.
///
/// ```
/// use tensorheap::trace::AllocTrace;
///
/// let trace = AllocTrace::read("event,id,bytes\nalloc,0,3145728\n".as_bytes())?;
/// let report = trace.simulate(&Default::default())?;
/// assert_eq!((report.peak_requested_bytes, report.peak_reserved_bytes), (3 << 20, 4 << 20));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Simulation {
    /// The most that was live at once, as requested.
    pub peak_requested_bytes: u64,
    /// The most that the device had handed out.
    pub peak_reserved_bytes: u64,
    /// Calls for memory and its addresses: to reserve, create, map, set access, unmap or release.
    pub driver_calls: u64,
    /// All other calls of the driver: for events, and to ask about or wait for streams.
    pub event_calls: u64,
    /// A model, not a measurement: the microseconds that the calls for memory take at published prices.
    pub modelled_driver_us: u64,
    /// Times that the host waited for the device.
    pub host_waits: u64,
    /// Times that one stream was made to wait for another.
    pub stream_waits: u64,
    /// Memory that was mapped at a further address.
    pub moved_bytes: u64,
    /// The number of requests.
    pub allocations: u64,
    /// Their sum.
    pub allocated_bytes: u64,
    /// The number of steps.
    pub steps: u64,
    /// The step, counted from 1, that made the last driver call. It is 0 if no step made one.
    pub last_driver_call_step: u64,
}

/// The microseconds for each handle that vAttention's authors measured (their table 3). Mapping includes setting
/// access, whose cost follows the handles and not the calls.
fn price_us(creates: u64, maps: u64, unmaps: u64, releases: u64) -> u64 {
    29 * creates + (2 + 38) * maps + 34 * unmaps + 23 * releases
}

impl Calls {
    /// As [`Simulation::modelled_driver_us`]. A segment costs what one handle does.
    pub fn modelled_driver_us(&self) -> u64 {
        let Self { mallocs, frees, .. } = self;
        price_us(self.creates + mallocs, self.maps + mallocs, self.unmaps + frees, self.releases + frees)
    }
}

impl AllocTrace {
    /// Runs the trace through the real [`CachingAllocator`] over a [`SimulatedDriver`], whose
    /// streams finish their work 1,000 events later, or when the host waits for it.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the capacity runs out, with the event and its line as its place.
    /// [`Error::InvalidArgument`] if there are more than 1,024 streams,
    /// or repeats are asked of a trace with no step.
    ///
    /// ```
    /// # use tensorheap::trace::{AllocTrace, SimulationOptions};
    /// let trace = AllocTrace::read("event,id,bytes\nstep,,\nalloc,0,4096\nfree,0,\n".as_bytes())?;
    /// let options = SimulationOptions::new().repeat(9);
    /// let report = trace.simulate(&options)?;
    /// assert_eq!((report.steps, report.last_driver_call_step), (10, 1));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn simulate(&self, options: &SimulationOptions) -> Result<Simulation> {
        self.simulate_with(options, |_| ())
    }

    /// Like [`simulate`](Self::simulate), and tells `observe` the reserved bytes after every event.
    pub(crate) fn simulate_with(
        &self,
        options: &SimulationOptions,
        mut observe: impl FnMut(u64),
    ) -> Result<Simulation> {
        if self.streams() > MAX_STREAMS {
            let cause =
                format!("the trace has {} streams; at most {MAX_STREAMS} can be simulated", self.streams());
            return Err(Error::InvalidArgument(cause));
        }
        let repeated = match options.repeat {
            0 => self.events().len(),
            _ => self.last_step()?,
        };
        let mut run = Run::new(self, options, &mut observe);
        for index in 0..self.events().len() {
            run.play(index, 0)?;
        }
        for repeat in 1..=options.repeat {
            run.set_aside(&self.events()[repeated..]);
            for index in repeated..self.events().len() {
                run.play(index, repeat)?;
            }
            for block in std::mem::take(&mut run.left_over).into_values().flatten() {
                drop(block);
                run.after_event();
            }
        }
        Ok(run.finish())
    }

    /// The index of the last `step` row that has something after it.
    fn last_step(&self) -> Result<usize> {
        let starts_work = |pair: &[Event]| pair[0] == Event::Step && pair[1] != Event::Step;
        let missing = || Error::InvalidArgument("the trace has no step to repeat".into());
        self.events().windows(2).rposition(starts_work).ok_or_else(missing)
    }
}

struct Run<'a> {
    trace: &'a AllocTrace,
    driver: SimulatedDriver,
    allocator: CachingAllocator<SimulatedDriver>,
    streams: Vec<StreamHandle<SimulatedDriver>>,
    /// By block number.
    live: Vec<Option<Block<SimulatedDriver>>>,
    /// What the previous step left live, by size and stream.
    left_over: BTreeMap<(u64, u16), VecDeque<Block<SimulatedDriver>>>,
    report: Simulation,
    observe: &'a mut dyn FnMut(u64),
}

impl<'a> Run<'a> {
    fn new(trace: &'a AllocTrace, options: &SimulationOptions, observe: &'a mut dyn FnMut(u64)) -> Self {
        let mut device = SimulatedOptions::new();
        if let Some(bytes) = options.capacity_bytes {
            device = device.capacity_bytes(saturate(bytes.min(MAX_CAPACITY)));
        }
        if options.plain_segments {
            device = device.page_bytes(None);
        }
        let driver = SimulatedDriver::with_options(device);
        let allocator = CachingAllocator::new(driver.clone());
        Self {
            trace,
            streams: (0..trace.streams() as u64).map(|stream| allocator.add_stream(stream)).collect(),
            live: std::iter::repeat_with(|| None).take(trace.blocks()).collect(),
            left_over: BTreeMap::new(),
            report: Simulation::default(),
            driver,
            allocator,
            observe,
        }
    }

    fn play(&mut self, index: usize, repeat: u64) -> Result<()> {
        let stopped = |error| stopped(error, index, self.trace.line(index), repeat);
        match self.trace.events()[index] {
            Event::Alloc { block, bytes, stream } => {
                let new = self.streams[usize::from(stream)].allocate(saturate(bytes)).map_err(stopped)?;
                self.live[block as usize] = Some(new);
                self.report.allocations += 1;
                self.report.allocated_bytes = self.report.allocated_bytes.saturating_add(bytes);
            }
            Event::Free { block, bytes, stream } => {
                let left_over = || self.left_over.get_mut(&(bytes, stream))?.pop_front();
                if let Some(block) = self.live[block as usize].take().or_else(left_over) {
                    block.record_use(&self.streams[usize::from(stream)], Access::Read).map_err(stopped)?;
                    drop(block);
                }
            }
            Event::Step => self.report.steps += 1,
        }
        self.after_event();
        Ok(())
    }

    fn after_event(&mut self) {
        self.driver.tick(1);
        let device = self.driver.stats();
        if device.driver_calls != self.report.driver_calls {
            self.report.driver_calls = device.driver_calls;
            self.report.last_driver_call_step = self.report.steps;
        }
        (self.observe)(device.reserved_bytes as u64);
    }

    /// Moves what `step` left live out of the way of its next run.
    fn set_aside(&mut self, step: &[Event]) {
        for event in step {
            if let Event::Alloc { block, bytes, stream } = *event
                && let Some(block) = self.live[block as usize].take()
            {
                self.left_over.entry((bytes, stream)).or_default().push_back(block);
            }
        }
    }

    /// Reserved bytes, calls and host waits are from the device's books, not the allocator's.
    fn finish(self) -> Simulation {
        let (device, cache) = (self.driver.stats(), self.allocator.stats());
        Simulation {
            peak_requested_bytes: cache.peak_requested_bytes as u64,
            peak_reserved_bytes: device.peak_reserved_bytes as u64,
            event_calls: cache.event_calls,
            modelled_driver_us: price_us(device.creates, device.maps, device.unmaps, device.releases),
            host_waits: device.host_waits,
            stream_waits: cache.stream_waits,
            moved_bytes: cache.moved_bytes,
            ..self.report
        }
    }
}

/// Names the event at which memory ran out.
#[cold]
fn stopped(mut error: Error, index: usize, line: u64, repeat: u64) -> Error {
    if let Error::OutOfMemory(report) = &mut error {
        let repeat = if repeat > 0 { format!(", repeat {repeat}") } else { String::new() };
        report.place = Some(format!("event {} (line {line}{repeat})", index + 1).into());
    }
    error
}
