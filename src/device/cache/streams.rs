//! Which work on which stream is known to have finished.
//!
//! A free records no event. It only notes its stream's current [`Epoch`]. An event is recorded
//! when someone needs to know about that epoch, and so stands for all the frees made in it.

use std::collections::VecDeque;
use std::ops::Index;

use crate::device::Driver;
use crate::{Error, Result};

/// The slot of a stream. It is used again once the stream is gone and its work has finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(u32);

impl StreamId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GraphId(pub u64);

/// The work between two events of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(u64);

impl Epoch {
    /// Before all work, so always finished.
    pub const IDLE: Self = Self(0);
}

/// A stream's work up to the end of an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fence {
    pub stream: StreamId,
    pub epoch: Epoch,
}

/// One stream's progress: `finished <= current`, and the events end epochs between the two.
pub struct Timeline<D: Driver> {
    /// `None` once the stream has been dropped, and its last epoch ended.
    handle: Option<D::Stream>,
    is_dropped: bool,
    /// The graph that the stream's work is going into.
    pub capture: Option<GraphId>,
    /// It stands still while the stream is gone or captured: nothing new runs then, so the event
    /// that ended it covers later frees too.
    current: Epoch,
    finished: Epoch,
    events: VecDeque<(Epoch, D::Event)>,
    /// By stream, the latest epoch that this one has been told to wait for.
    awaited: Vec<Epoch>,
    /// The epoch in which it was last told to wait.
    last_wait: Epoch,
}

impl<D: Driver> Timeline<D> {
    /// The driver's stream, if calls on it are allowed.
    fn open(&self) -> Option<&D::Stream> {
        self.handle.as_ref().filter(|_| self.capture.is_none())
    }

    /// The first event that covers `epoch`.
    fn event(&self, epoch: Epoch) -> Option<&(Epoch, D::Event)> {
        self.events.get(self.events.partition_point(|(ended, _)| *ended < epoch))
    }
}

/// An unpolled stream keeps this many events. Fewer make waits coarser; more hold driver objects.
const MAX_EVENTS: usize = 64;

pub struct Streams<D: Driver> {
    timelines: Vec<Timeline<D>>,
    spare_events: Vec<D::Event>,
    pub calls: u64,
    pub host_waits: u64,
    pub stream_waits: u64,
}

impl<D: Driver> Streams<D> {
    pub fn new() -> Self {
        Self { timelines: Vec::new(), spare_events: Vec::new(), calls: 0, host_waits: 0, stream_waits: 0 }
    }

    pub fn ids(&self) -> impl Iterator<Item = StreamId> + use<D> {
        (0..self.timelines.len() as u32).map(StreamId)
    }

    #[inline]
    pub fn are_several(&self) -> bool {
        self.timelines.len() > 1
    }

    pub fn add(&mut self, driver: &D, handle: D::Stream) -> StreamId {
        // Whatever still names a finished stream's slot may as well name the new stream.
        for id in self.ids() {
            if self[id].is_dropped {
                self.retire(driver, id);
            }
            let is_gone = self[id].handle.is_none() && self[id].capture.is_none();
            if is_gone && self.poll(driver, self.now(id)).is_ok() && self.has_finished(self.now(id)) {
                let timeline = &mut self.timelines[id.index()];
                (timeline.handle, timeline.is_dropped) = (Some(handle), false);
                timeline.current.0 += 1;
                return id;
            }
        }
        self.timelines.push(Timeline {
            handle: Some(handle),
            is_dropped: false,
            capture: None,
            current: Epoch(1),
            finished: Epoch::IDLE,
            events: VecDeque::new(),
            awaited: Vec::new(),
            last_wait: Epoch::IDLE,
        });
        StreamId(self.timelines.len() as u32 - 1)
    }

    /// Ends a stream's last epoch, and hands back the driver's stream. One that refuses is kept, and asked again.
    pub fn retire(&mut self, driver: &D, id: StreamId) -> Option<D::Stream> {
        // If this fails the epoch has no event, and whoever needs it waits for the whole device.
        let refuses = self[id].open().is_some() && matches!(self.record(driver, id), Ok(false));
        let timeline = &mut self.timelines[id.index()];
        timeline.is_dropped = true;
        timeline.handle.take_if(|_| !refuses)
    }

    pub fn begin_capture(&mut self, driver: &D, id: StreamId, graph: GraphId) -> Result<()> {
        if !self.record(driver, id)? {
            return Err(Error::InvalidArgument("the stream is being captured already".into()));
        }
        self.timelines[id.index()].capture = Some(graph);
        Ok(())
    }

    pub fn end_capture(&mut self, id: StreamId) {
        let timeline = &mut self.timelines[id.index()];
        timeline.capture = None;
        timeline.current.0 += u64::from(timeline.handle.is_some());
    }

    /// All the work queued on a stream so far.
    #[inline]
    pub fn now(&self, stream: StreamId) -> Fence {
        Fence { stream, epoch: self[stream].current }
    }

    /// Whether the work was found finished when its stream was last polled.
    pub fn has_finished(&self, fence: Fence) -> bool {
        fence.epoch <= self[fence.stream].finished
    }

    /// Whether later work on `stream` comes after the fence already.
    pub fn is_after(&self, stream: StreamId, fence: Fence) -> bool {
        let awaited = self[stream].awaited.get(fence.stream.index());
        fence.stream == stream || self.has_finished(fence) || awaited.is_some_and(|&it| fence.epoch <= it)
    }

    /// The fence of `stream` that stands for these, all of which it comes after.
    pub fn translate(&self, fences: &[Fence], stream: StreamId) -> Fence {
        let is_idle = fences.iter().all(|&fence| self.has_finished(fence));
        if is_idle { Fence { stream, epoch: Epoch::IDLE } } else { self.now(stream) }
    }

    /// Asks the driver how far a stream has got, and sees to it that a later call can find the fence finished.
    pub fn poll(&mut self, driver: &D, fence: Fence) -> Result<()> {
        self.mark(driver, fence)?;
        while let Some((epoch, event)) = self.timelines[fence.stream.index()].events.front() {
            self.calls += 1;
            if !driver.is_complete(event)? {
                break;
            }
            self.finish(fence.stream, *epoch);
        }
        Ok(())
    }

    /// Puts all later work on `waiter`, which is not being captured, after the fence. False if either stream
    /// [refuses](Driver::record_event).
    pub fn order(&mut self, driver: &D, waiter: StreamId, fence: Fence) -> Result<bool> {
        if !self.is_after(waiter, fence) && !self.mark(driver, fence)? {
            return Ok(false);
        }
        if self.is_after(waiter, fence) {
            return Ok(true);
        }
        let (Some(stream), Some(&(epoch, ref event))) =
            (self.timelines[waiter.index()].open(), self.timelines[fence.stream.index()].event(fence.epoch))
        else {
            return self.wait(driver, fence);
        };
        self.calls += 1;
        if !driver.stream_wait(stream, event)? {
            return Ok(false);
        }
        self.stream_waits += 1;
        let Timeline { awaited, last_wait, current, .. } = &mut self.timelines[waiter.index()];
        awaited.resize(awaited.len().max(fence.stream.index() + 1), Epoch::IDLE);
        (awaited[fence.stream.index()], *last_wait) = (epoch, *current);
        Ok(true)
    }

    /// Blocks the host until the fence's work has finished. False if its stream refuses.
    pub fn wait(&mut self, driver: &D, fence: Fence) -> Result<bool> {
        if self.has_finished(fence) || !self.mark(driver, fence)? {
            return Ok(self.has_finished(fence));
        }
        self.poll(driver, fence)?;
        if !self.has_finished(fence) {
            self.calls += 1;
            let epoch = match self[fence.stream].event(fence.epoch) {
                Some((epoch, event)) => driver.host_wait(event).map(|()| *epoch),
                None => driver.synchronize().map(|()| fence.epoch),
            }?;
            self.host_waits += 1;
            self.finish(fence.stream, epoch);
        }
        Ok(true)
    }

    /// Ends the fence's epoch if it goes on. False if its stream refuses.
    fn mark(&mut self, driver: &D, Fence { stream, epoch }: Fence) -> Result<bool> {
        if epoch < self[stream].current || self[stream].open().is_none() {
            return Ok(true);
        }
        let is_ended = self.record(driver, stream)?;
        self.timelines[stream.index()].current.0 += u64::from(is_ended);
        Ok(is_ended)
    }

    /// Records an event for the current epoch, or finds it finished. False if the stream refuses.
    fn record(&mut self, driver: &D, id: StreamId) -> Result<bool> {
        let timeline = &mut self.timelines[id.index()];
        let Some(stream) = timeline.open() else { return Ok(false) };
        // A fresh event takes a trip to the device, so an idle stream would look busy. But a stream may also
        // look idle while it waits for another, until an event behind that wait has been seen to complete.
        if timeline.last_wait <= timeline.finished {
            self.calls += 1;
            if driver.is_idle(stream)? {
                self.finish(id, self[id].current);
                return Ok(true);
            }
        }
        self.calls += u64::from(self.spare_events.is_empty());
        let mut event = self.spare_events.pop().map_or_else(|| driver.create_event(), Ok)?;
        self.calls += 1;
        if !driver.record_event(&mut event, stream)? {
            self.spare_events.push(event);
            return Ok(false);
        }
        timeline.events.push_back((timeline.current, event));
        if timeline.events.len() > MAX_EVENTS {
            // The next event covers it. The oldest stays, or a deep queue would never show progress.
            let merged = timeline.events.remove(MAX_EVENTS / 2);
            self.spare_events.extend(merged.map(|(_, event)| event));
        }
        Ok(true)
    }

    fn finish(&mut self, id: StreamId, epoch: Epoch) {
        let timeline = &mut self.timelines[id.index()];
        timeline.finished = epoch;
        let passed = timeline.events.partition_point(|(ended, _)| *ended <= epoch);
        self.spare_events.extend(timeline.events.drain(..passed).map(|(_, event)| event));
    }
}

impl<D: Driver> Index<StreamId> for Streams<D> {
    type Output = Timeline<D>;

    #[inline]
    fn index(&self, id: StreamId) -> &Timeline<D> {
        &self.timelines[id.index()]
    }
}
