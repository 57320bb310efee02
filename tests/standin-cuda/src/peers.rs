//! Waits and copies between two devices. Only one device is locked at a time.

#![allow(non_snake_case)]

use crate::api::current;
use crate::clock::{Clock, Tick};
use crate::device::{Device, Handle, Work, owner, serve};
use crate::status::{Outcome, require};

/// Work of this device that comes after `work` of another. That has run already, but the host
/// learns so only by seeing this finish.
#[derive(Debug)]
pub(crate) struct Debt {
    pub tick: Tick,
    pub ordinal: usize,
    pub work: Clock,
}

impl Device {
    fn submit_after(&mut self, stream: Handle, own: Work, ordinal: usize, work: Clock) -> Outcome {
        require(self.streams.capture_of(stream)?.is_none(), "no capture across devices is known")?;
        self.submit(stream, own)?;
        let tick = self.streams.queue.last().unwrap().moment.tick;
        self.debts.push(Debt { tick, ordinal, work });
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> u32 {
    const NAME: &str = "cuStreamWaitEvent";
    let Some(other) = owner(event).filter(|&other| Some(other) != current()) else {
        return serve(current(), NAME, |device| device.streams.wait(stream, event));
    };
    let mut work = Clock::default();
    let status = serve(Some(other), NAME, |device| {
        work = device.streams.work_before(event)?;
        device.run(|queued| work.has(queued.moment.tick));
        Ok(())
    });
    if status != 0 {
        return status;
    }
    serve(current(), NAME, |device| device.submit_after(stream, Work::Marker, other, work))
}

/// The stream must be the target's.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    here: Handle,
    from: u64,
    there: Handle,
    len: usize,
    stream: Handle,
) -> u32 {
    const NAME: &str = "cuMemcpyPeerAsync";
    let (mut work, mut bytes, other) = (Clock::default(), vec![0; len], owner(there));
    let mut status = serve(owner(here), NAME, |device| {
        let before = device.streams.work_on(stream)?;
        let awaited = device.debts.iter().filter(|debt| Some(debt.ordinal) == other && before.has(debt.tick));
        awaited.for_each(|debt| work.join(&debt.work));
        Ok(())
    });
    if status == 0 {
        status = serve(other, NAME, |device| {
            let moment = device.streams.visit(&work, device.now);
            work = moment.after.clone();
            device.memory.read(from, &mut bytes, &moment)
        });
    }
    if status != 0 {
        return status;
    }
    serve(owner(here), NAME, |device| {
        device.submit_after(stream, Work::Store { to, bytes }, other.unwrap(), work)
    })
}
