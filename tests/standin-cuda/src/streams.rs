//! Streams, events and capture: what is queued, and in which order it must run.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::clock::{Clock, Moment, Tick};
use crate::device::{Handle, Work, handle};
use crate::status::{
    CAPTURE_IMPLICIT, CAPTURE_INVALIDATED, CAPTURE_UNJOINED, NOT_READY, Outcome, Refusal, require,
};

const NULL: Handle = 0;
const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
/// `CU_STREAM_CAPTURE_STATUS_INVALIDATED`.
const INVALIDATED: u32 = 2;

#[derive(Debug)]
pub(crate) struct Queued {
    pub work: Work,
    pub moment: Moment,
    pub at: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Captured {
    pub work: Work,
    pub at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Name {
    Legacy,
    PerThread(u64),
    Created(Handle),
}

/// std's own ids cannot be had while a thread ends.
fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}

#[derive(Debug, Default)]
struct Stream {
    /// All that its next work is ordered after.
    clock: Clock,
    /// Its last work, and all that this is ordered after.
    last_work: Clock,
    /// Takes turns with the legacy default stream.
    blocking: bool,
    capture: Option<u64>,
    /// The places in the capture's work that it is ordered after.
    captured: BTreeSet<usize>,
}

#[derive(Debug)]
enum Event {
    After(Clock),
    Captured(u64, BTreeSet<usize>),
}

#[derive(Debug)]
struct Capture {
    origin: usize,
    /// Memory calls and queries are allowed meanwhile.
    relaxed: bool,
    is_void: bool,
    work: Vec<Captured>,
}

#[derive(Debug, Default)]
pub(crate) struct Streams {
    /// Every stream that has ever been, since the work of a destroyed one goes on.
    all: Vec<Stream>,
    alive: HashMap<Name, usize>,
    events: HashMap<Handle, Event>,
    captures: HashMap<u64, Capture>,
    /// In the order of queueing, which is one in which it may run.
    pub queue: Vec<Queued>,
    /// What has run.
    pub done: Clock,
    /// What the host has been told has run.
    pub seen: Clock,
}

impl Streams {
    pub fn objects(&self) -> usize {
        self.events.len() + self.alive.keys().filter(|name| matches!(name, Name::Created(_))).count()
    }

    /// Takes the first value that is free, so that a destroyed stream's handle comes back at once.
    pub fn create(&mut self, ordinal: usize, blocking: bool) -> Handle {
        let mut values = (0..=u32::MAX).rev().map(|number| handle(ordinal, number.into()));
        let value = values.find(|&value| !self.alive.contains_key(&Name::Created(value))).unwrap();
        self.add(Name::Created(value), blocking);
        value
    }

    pub fn destroy(&mut self, stream: Handle) -> Outcome {
        require(self.capture_of(stream)?.is_none(), "the stream is capturing")?;
        require(self.alive.remove(&Name::Created(stream)).is_some(), "a default stream cannot be destroyed")
    }

    fn add(&mut self, name: Name, blocking: bool) -> usize {
        self.alive.insert(name, self.all.len());
        self.all.push(Stream { blocking, ..Stream::default() });
        self.all.len() - 1
    }

    pub fn index(&mut self, stream: Handle) -> Outcome<usize> {
        let name = match stream {
            NULL | LEGACY => Name::Legacy,
            PER_THREAD => Name::PerThread(this_thread()),
            _ => Name::Created(stream),
        };
        match (self.alive.get(&name), name) {
            (Some(&index), _) => Ok(index),
            (None, Name::Created(_)) => Err("the stream is destroyed, or of another context".into()),
            (None, _) => Ok(self.add(name, true)),
        }
    }

    /// The captures that any use of this stream would void: for the legacy stream, those of blocking streams.
    fn crossed_captures(&self, stream: Handle) -> Vec<u64> {
        self.all
            .iter()
            .filter(|other| stream <= LEGACY && other.blocking)
            .filter_map(|it| it.capture)
            .collect()
    }

    /// The index of a stream that is being put to use.
    fn used(&mut self, stream: Handle) -> Outcome<usize> {
        let crossed = self.crossed_captures(stream);
        crossed.iter().for_each(|capture| self.captures.get_mut(capture).unwrap().is_void = true);
        match self.capture_status(stream)? {
            INVALIDATED => Err(Refusal::Code(CAPTURE_INVALIDATED)),
            _ => self.index(stream),
        }
    }

    /// A `CUstreamCaptureStatus`.
    pub fn capture_status(&mut self, stream: Handle) -> Outcome<u32> {
        if !self.crossed_captures(stream).is_empty() {
            return Err(Refusal::Code(CAPTURE_IMPLICIT));
        }
        Ok(self.capture_of(stream)?.map_or(0, |id| if self.captures[&id].is_void { INVALIDATED } else { 1 }))
    }

    /// The moment of work that another device does here, at once, after `work`.
    pub fn visit(&mut self, work: &Clock, now: u64) -> Moment {
        let (tick, mut after) = (Tick { stream: self.all.len(), count: 1 }, self.seen.clone());
        self.all.push(Stream::default());
        self.done.add(tick);
        after.join(work);
        after.add(tick);
        Moment { tick, after, named_at: now }
    }

    /// Orders the stream after what the host has seen, and after what the legacy stream's rules add.
    fn catch_up(&mut self, index: usize) -> &mut Clock {
        let mut clock = self.seen.clone();
        match self.alive.get(&Name::Legacy) {
            Some(&legacy) if legacy == index => {
                self.all.iter().filter(|other| other.blocking).for_each(|other| clock.join(&other.clock));
            }
            Some(&legacy) if self.all[index].blocking => clock.join(&self.all[legacy].clock),
            _ => {}
        }
        self.all[index].clock.join(&clock);
        &mut self.all[index].clock
    }

    pub fn submit(&mut self, stream: Handle, work: Work, at: u64, named_at: u64) -> Outcome {
        let index = self.used(stream)?;
        if let Some(capture) = self.all[index].capture {
            require(!matches!(work, Work::Store { .. } | Work::Fetch { .. }), "pageable memory is captured")?;
            let captured = &mut self.captures.get_mut(&capture).unwrap().work;
            if !matches!(work, Work::Marker) {
                self.all[index].captured.insert(captured.len());
                captured.push(Captured { work, at: named_at });
            }
            return Ok(());
        }
        let clock = self.catch_up(index);
        let tick = Tick { stream: index, count: clock.count(index) + 1 };
        clock.add(tick);
        let moment = Moment { tick, after: clock.clone(), named_at };
        self.all[index].last_work = moment.after.clone();
        self.queue.push(Queued { work, moment, at });
        Ok(())
    }

    /// What a host that waits for `stream` waits for.
    pub fn work_on(&mut self, stream: Handle) -> Outcome<Clock> {
        if self.capture_of(stream)?.is_some() {
            self.void_captures();
            return Err("the stream is capturing".into());
        }
        let index = self.used(stream)?;
        Ok(self.catch_up(index).clone())
    }

    /// What a query of `stream` asks about. `cuda.h` does not say that a wait at its end counts, so it does not.
    pub fn own_work(&mut self, stream: Handle) -> Outcome<Clock> {
        self.work_on(stream)?;
        self.index(stream).map(|index| self.all[index].last_work.clone())
    }

    pub fn all_work(&mut self) -> Outcome<Clock> {
        self.void_captures();
        require(self.captures.is_empty(), "a stream is capturing")?;
        let mut clock = Clock::default();
        self.all.iter().for_each(|stream| clock.join(&stream.clock));
        Ok(clock)
    }

    pub fn query(&mut self, work: &Clock) -> Outcome {
        if !self.done.covers(work) {
            return Err(Refusal::Code(NOT_READY));
        }
        self.seen.join(work);
        Ok(())
    }

    pub fn create_event(&mut self, event: Handle) {
        self.events.insert(event, Event::After(Clock::default()));
    }

    pub fn destroy_event(&mut self, event: Handle) -> Outcome {
        self.event(event)?;
        self.events.remove(&event);
        Ok(())
    }

    fn event(&self, event: Handle) -> Outcome<&Event> {
        self.events.get(&event).ok_or("the event is destroyed, or of another context".into())
    }

    pub fn record(&mut self, event: Handle, stream: Handle, now: u64) -> Outcome {
        self.event(event)?;
        self.submit(stream, Work::Marker, now, now)?;
        let index = self.index(stream)?;
        let state = match self.all[index].capture {
            Some(capture) => Event::Captured(capture, self.all[index].captured.clone()),
            None => Event::After(self.work_on(stream)?),
        };
        self.events.insert(event, state);
        Ok(())
    }

    pub fn work_before(&self, event: Handle) -> Outcome<Clock> {
        match self.event(event)? {
            Event::After(clock) => Ok(clock.clone()),
            Event::Captured(..) => Err("the event was captured".into()),
        }
    }

    pub fn wait(&mut self, stream: Handle, event: Handle) -> Outcome {
        let index = self.used(stream)?;
        match (self.event(event)?, self.all[index].capture) {
            (&Event::Captured(capture, ref before), own) => {
                require(self.captures.contains_key(&capture), "the event's capture has ended")?;
                require(own.is_none_or(|own| own == capture), "two captures would merge")?;
                let before = before.clone();
                self.all[index].captured.extend(before);
                self.all[index].capture = Some(capture);
            }
            (Event::After(_), Some(_)) => return Err("a capture waits for work outside it".into()),
            (Event::After(clock), None) => {
                let clock = clock.clone();
                self.catch_up(index).join(&clock);
            }
        }
        Ok(())
    }

    pub fn capture_of(&mut self, stream: Handle) -> Outcome<Option<u64>> {
        let index = self.index(stream)?;
        Ok(self.all[index].capture)
    }

    pub fn void_captures(&mut self) {
        self.captures.values_mut().for_each(|capture| capture.is_void = true);
    }

    pub fn are_captures_relaxed(&self) -> bool {
        self.captures.values().all(|capture| capture.relaxed)
    }

    pub fn begin_capture(&mut self, stream: Handle, id: u64, relaxed: bool) -> Outcome {
        require(stream > LEGACY, "the legacy stream cannot be captured")?;
        let origin = self.index(stream)?;
        require(self.all[origin].capture.is_none(), "the stream is already capturing")?;
        self.all[origin].capture = Some(id);
        self.captures.insert(id, Capture { origin, relaxed, is_void: false, work: Vec::new() });
        Ok(())
    }

    /// The graph is flat: branches replay one after another.
    pub fn end_capture(&mut self, stream: Handle) -> Outcome<Vec<Captured>> {
        let index = self.index(stream)?;
        let id = self.all[index].capture.ok_or("the stream is not capturing")?;
        require(self.captures[&id].origin == index, "the capture began on another stream")?;
        let joined = self.all[index].captured.len();
        for stream in self.all.iter_mut().filter(|stream| stream.capture == Some(id)) {
            (stream.capture, stream.captured) = Default::default();
        }
        match self.captures.remove(&id).unwrap() {
            Capture { is_void: true, .. } => Err(Refusal::Code(CAPTURE_INVALIDATED)),
            Capture { work, .. } if work.len() > joined => Err(Refusal::Code(CAPTURE_UNJOINED)),
            Capture { work, .. } => Ok(work),
        }
    }
}
