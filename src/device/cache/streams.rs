//! Which work on which stream is known to have finished.
//!
//! A free records no event. It only notes its stream's current [`Epoch`]. An event is recorded
//! when someone needs to know about that epoch, and so stands for all the frees made in it.

use std::collections::VecDeque;
use std::ops::Index;

use super::sharing::GraphId;
use crate::Result;
use crate::device::Driver;

/// The slot of a stream. It is used again once the stream is gone and its work has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(u32);

impl StreamId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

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
    /// `None` once the stream has been dropped.
    handle: Option<D::Stream>,
    /// The graph that the stream's work is going into.
    pub capture: Option<GraphId>,
    /// It stands still while the stream is gone or captured: nothing new runs then, so the event
    /// that ended it covers later frees too.
    current: Epoch,
    finished: Epoch,
    events: VecDeque<(Epoch, D::Event)>,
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
    pub host_waits: u64,
    pub stream_waits: u64,
}

impl<D: Driver> Streams<D> {
    pub fn new() -> Self {
        Self { timelines: Vec::new(), spare_events: Vec::new(), host_waits: 0, stream_waits: 0 }
    }

    pub fn ids(&self) -> impl Iterator<Item = StreamId> + use<D> {
        (0..self.timelines.len() as u32).map(StreamId)
    }

    pub fn add(&mut self, driver: &D, handle: D::Stream) -> StreamId {
        // Whatever still names a finished stream's slot may as well name the new stream.
        for id in self.ids() {
            let is_gone = self[id].handle.is_none() && self[id].capture.is_none();
            if is_gone && self.poll(driver, id).is_ok() && self.has_finished(self.now(id)) {
                let timeline = &mut self.timelines[id.index()];
                timeline.handle = Some(handle);
                timeline.current.0 += 1;
                return id;
            }
        }
        self.timelines.push(Timeline {
            handle: Some(handle),
            capture: None,
            current: Epoch(1),
            finished: Epoch::IDLE,
            events: VecDeque::new(),
        });
        StreamId(self.timelines.len() as u32 - 1)
    }

    /// Ends a stream's last epoch, and hands back the driver's stream.
    pub fn retire(&mut self, driver: &D, id: StreamId) -> Option<D::Stream> {
        // If this fails the epoch has no event, and whoever needs it waits for the whole device.
        let _ = self.record(driver, id);
        self.timelines[id.index()].handle.take()
    }

    pub fn begin_capture(&mut self, driver: &D, id: StreamId, graph: GraphId) -> Result<()> {
        self.record(driver, id)?;
        self.timelines[id.index()].capture = Some(graph);
        Ok(())
    }

    pub fn end_capture(&mut self, graph: GraphId) {
        for timeline in self.timelines.iter_mut().filter(|it| it.capture == Some(graph)) {
            timeline.capture = None;
            timeline.current.0 += u64::from(timeline.handle.is_some());
        }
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

    /// The latest fence that waiting for this one would cover.
    pub fn widen(&self, fence: Fence) -> Fence {
        let timeline = &self[fence.stream];
        Fence { epoch: timeline.event(fence.epoch).map_or(timeline.current, |(ended, _)| *ended), ..fence }
    }

    /// How many epochs its stream has gone through since.
    pub fn age(&self, fence: Fence) -> u64 {
        self[fence.stream].current.0 - fence.epoch.0
    }

    /// Makes sure that an event covers the fence, so that polling can find it finished.
    pub fn mark(&mut self, driver: &D, Fence { stream, epoch }: Fence) -> Result<()> {
        if epoch == self[stream].current && self.record(driver, stream)? {
            self.timelines[stream.index()].current.0 += 1;
        }
        Ok(())
    }

    /// Asks the driver how far a stream has got.
    pub fn poll(&mut self, driver: &D, id: StreamId) -> Result<()> {
        while let Some((epoch, event)) = self[id].events.front()
            && driver.is_complete(event)?
        {
            self.finish(id, *epoch);
        }
        Ok(())
    }

    /// Puts all later work on `waiter` after the fence.
    pub fn order(&mut self, driver: &D, waiter: StreamId, fence: Fence) -> Result<()> {
        if fence.stream == waiter || self.has_finished(fence) {
            return Ok(());
        }
        self.mark(driver, fence)?;
        // A captured stream cannot wait for an event from outside its graph.
        let (Some(stream), Some((_, event))) = (self[waiter].open(), self[fence.stream].event(fence.epoch))
        else {
            return self.wait(driver, fence);
        };
        driver.stream_wait(stream, event)?;
        self.stream_waits += 1;
        Ok(())
    }

    /// Blocks the host until the fence's work has finished.
    pub fn wait(&mut self, driver: &D, fence: Fence) -> Result<()> {
        if self.has_finished(fence) {
            return Ok(());
        }
        self.mark(driver, fence)?;
        let epoch = match self[fence.stream].event(fence.epoch) {
            Some((epoch, event)) if driver.is_complete(event)? => *epoch,
            Some(&(epoch, ref event)) => {
                driver.host_wait(event)?;
                self.host_waits += 1;
                epoch
            }
            None => {
                driver.synchronize()?;
                self.host_waits += 1;
                fence.epoch
            }
        };
        self.finish(fence.stream, epoch);
        Ok(())
    }

    /// Records an event for the current epoch, and says whether the stream allowed that.
    fn record(&mut self, driver: &D, id: StreamId) -> Result<bool> {
        let timeline = &mut self.timelines[id.index()];
        let Some(stream) = timeline.open() else { return Ok(false) };
        let mut event = self.spare_events.pop().map_or_else(|| driver.create_event(), Ok)?;
        driver.record_event(&mut event, stream)?;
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
