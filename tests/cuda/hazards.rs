//! Faults that other caching allocators have had. Those that need injected failures are in `standin::faults`.

use std::collections::VecDeque;
use std::thread;

use tensorheap::device::cuda::Buffer;
use tensorheap::{Error, Result};

use crate::rig::{BIG, MIB, assert_marked, mark, marked, on_device, sample, with_pages};

#[test]
fn small_blocks_do_not_pin_a_huge_segment() {
    on_device(|rig| {
        let [stream] = rig.streams();
        rig.cuda.set_limit(Some(544 * MIB))?;
        drop(marked(&stream, 512 * MIB, 1)?);
        let small = [marked(&stream, 4096, 2)?, marked(&stream, 3 * MIB, 2)?, marked(&stream, 3 * MIB, 2)?];
        let huge = marked(&stream, 512 * MIB, 3)?;
        small.iter().try_for_each(|buffer| assert_marked(&stream, buffer, 2))?;
        assert_marked(&stream, &huge, 3)
    });
}

#[test]
fn memory_is_not_stranded_per_stream() {
    on_device(|rig| {
        let streams = rig.streams::<32>();
        for stream in &streams {
            drop(marked(stream, 2 * BIG, 1)?);
            stream.synchronize()?;
            assert_eq!(rig.cuda.stats().reserved_bytes, 2 * BIG);
        }
        Ok(())
    });
}

#[test]
fn the_only_fit_waits_on_an_event_and_the_first_call_succeeds() {
    on_device(|rig| {
        let [a, b] = rig.streams();
        rig.cuda.set_limit(Some(BIG + 4 * MIB))?;
        let only = marked(&a, BIG, 1)?;
        let stall = rig.stall(&b);
        let seen_by_b = sample(&b, &only)?;
        drop(only);
        stall.assert_lasts();
        assert_marked(&a, &marked(&a, BIG, 2)?, 2)?;
        assert_marked(&b, &seen_by_b, 1)
    });
}

#[test]
fn nothing_is_unmapped_under_queued_work() {
    on_device(|rig| {
        let [a, b] = rig.streams();
        let buffer = marked(&a, BIG, 1)?;
        let stall = rig.stall(&b);
        let seen_by_b = sample(&b, &buffer)?;
        drop(buffer);
        stall.assert_lasts();
        rig.cuda.empty_cache()?;
        assert!(rig.cuda.stats().reserved_bytes < BIG);
        assert_marked(&b, &seen_by_b, 1)
    });
}

#[test]
fn pages_move_while_work_on_their_old_address_is_queued() {
    with_pages(|rig| {
        let [a, b] = rig.streams();
        rig.cuda.set_limit(Some(8 * BIG + 4 * MIB))?;
        let mut row = (0..8).map(|value| marked(&a, BIG, value).map(Some)).collect::<Result<Vec<_>>>()?;
        let stall = rig.stall(&a);
        let holes = row.iter_mut().step_by(2).map(|slot| sample(&a, &slot.take().unwrap()));
        let samples = holes.collect::<Result<Vec<_>>>()?;

        stall.assert_lasts();
        let mut joined = b.alloc_zeros(4 * BIG)?;
        mark(b.cudarc(), &mut joined, 99)?;
        assert!(rig.cuda.stats().moved_bytes >= 3 * BIG as u64);
        assert_marked(&b, &joined, 99)?;
        let by_value = samples.iter().zip(row.iter().flatten()).flat_map(|(even, odd)| [even, odd]);
        (0..).zip(by_value).try_for_each(|(value, buffer)| assert_marked(&a, buffer, value))
    });
}

#[test]
fn neighbours_in_one_page_are_written_at_once_through_two_addresses() {
    with_pages(|rig| {
        let [a, b] = rig.streams();
        // Each hole starts in the page in which a kept buffer ends.
        let row = (0..8).map(|_| a.alloc::<u8>(BIG + 512)).collect::<Result<Vec<_>>>()?;
        let mut kept: Vec<_> = row.into_iter().step_by(2).collect();
        rig.cuda.set_limit(rig.cuda.stats().reserved_bytes)?;
        let mut joined = b.alloc::<u8>(3 * BIG)?;
        assert!(rig.cuda.stats().moved_bytes > 0 && !joined.address().is_multiple_of(2 * MIB as u64));
        for value in 1..20 {
            kept.iter_mut().try_for_each(|buffer| mark(a.cudarc(), buffer, value))?;
            b.cudarc().memset_zeros(&mut joined)?;
            mark(b.cudarc(), &mut joined, 100 + value)?;
        }
        kept.iter().try_for_each(|buffer| assert_marked(&a, buffer, 19))?;
        assert_marked(&b, &joined, 119)
    });
}

#[test]
fn a_stream_dies_while_busy() {
    on_device(|rig| {
        let [main, doomed] = rig.streams();
        rig.cuda.set_limit(Some(BIG + 4 * MIB))?;
        let (buffer, mut copy) = (marked(&main, BIG, 1)?, main.alloc::<u8>(256)?);
        let stall = rig.stall(&doomed);
        doomed.cudarc().memcpy_dtod(&buffer.slice(..256)?, &mut copy)?;
        drop(doomed);
        // On the stand-in, this one has the dead stream's handle.
        let [heir] = rig.streams();
        drop(buffer);
        stall.assert_lasts();
        assert_marked(&heir, &marked(&heir, BIG, 2)?, 2)?;
        assert_marked(&main, &copy, 1)
    });
}

#[test]
fn used_on_b_then_dropped_and_allocated_on_a() {
    on_device(|rig| {
        let [a, b] = rig.streams();
        for bytes in [512, MIB, BIG] {
            let buffer = marked(&a, bytes, 1)?;
            let stall = rig.stall(&b);
            let seen_by_b = sample(&b, &buffer)?;
            drop(buffer);
            stall.assert_lasts();
            assert_marked(&a, &marked(&a, bytes, 2)?, 2)?;
            assert_marked(&b, &seen_by_b, 1)?;
        }
        Ok(())
    });
}

#[test]
fn reused_on_a_and_first_used_on_b() {
    on_device(|rig| {
        let [a, b] = rig.streams();
        let first = marked(&a, BIG, 1)?;
        let stall = rig.stall(&a);
        let (seen_by_a, address) = (sample(&a, &first)?, first.address());
        drop(first);
        let mut second = a.alloc(BIG)?;
        assert_eq!(second.address(), address);
        mark(b.cudarc(), &mut second, 2)?;
        stall.assert_lasts();
        assert_marked(&b, &second, 2)?;
        assert_marked(&a, &seen_by_a, 1)
    });
}

/// The stream in the middle has a wait and no work, and must not pass for idle.
#[test]
fn memory_passes_through_a_stream_that_never_uses_it() {
    on_device(|rig| {
        let [a, b, c] = rig.streams();
        rig.cuda.set_limit(Some(BIG + 4 * MIB))?;
        let first = marked(&a, BIG, 1)?;
        let stall = rig.stall(&a);
        let seen_by_a = sample(&a, &first)?;
        drop(first);
        drop(b.alloc::<u8>(BIG)?);
        stall.assert_lasts();
        assert_marked(&c, &marked(&c, BIG, 2)?, 2)?;
        assert_marked(&a, &seen_by_a, 1)
    });
}

#[test]
fn reserved_stays_bounded_when_the_host_runs_ahead() {
    on_device(|rig| {
        let [compute, copy] = rig.streams();
        let (mut results, mut times) = (Vec::new(), Vec::new());
        drop((copy.alloc::<u8>(1)?, compute.alloc::<u8>(2 * BIG)?));
        let stall = rig.stall(&copy);
        for step in 0..40 {
            if step == 10 {
                stall.assert_lasts();
            }
            results.push((step, sample(&copy, &marked(&compute, BIG, step)?)?));
            if let Some(gpu) = rig.standin {
                times.push(gpu.report().now);
                times.iter().nth_back(10).inspect(|&&ten_steps_ago| gpu.run_until(ten_steps_ago));
            }
        }
        assert!(rig.cuda.stats().peak_reserved_bytes <= 3 * BIG, "{:?}", rig.cuda.stats());
        results.iter().try_for_each(|(step, result)| assert_marked(&copy, result, *step))
    });
}

#[test]
fn everything_is_given_back() {
    on_device(|rig| {
        let [a, b] = rig.streams();
        for bytes in [300, 5 * MIB, 3 * BIG] {
            sample(&b, &marked(&a, bytes, 1)?)?;
            a.upload(rig.cuda.alloc_pinned::<u8>(300)?, &mut b.alloc(300)?)?;
        }
        rig.cuda.empty_cache()?;
        assert_eq!((rig.cuda.stats().reserved_bytes, rig.cuda.pinned_stats().reserved_bytes), (0, 0));
        rig.standin.inspect(|gpu| assert_eq!((gpu.report().held_bytes, gpu.report().pinned_bytes), (0, 0)));
        Ok(())
    });
}

#[test]
fn out_of_memory_gives_the_figures_and_the_allocator_stays_usable() {
    on_device(|rig| {
        let [stream] = rig.streams();
        rig.cuda.set_limit(Some(2 * BIG))?;
        let live = marked(&stream, BIG, 1)?;
        let Err(Error::OutOfMemory(report)) = stream.alloc::<u8>(BIG + 1) else { panic!("it fitted") };
        assert_eq!((report.requested, report.live, report.limit), (BIG + 1, Some(BIG), Some(2 * BIG)));
        assert!(report.cached.is_some() && report.largest_free.is_some());

        rig.cuda.set_limit(None)?;
        assert!(matches!(stream.alloc::<u8>(1 << 50), Err(Error::OutOfMemory(_))));
        assert!(matches!(stream.alloc::<u64>(usize::MAX / 4), Err(Error::Shape(_))));
        assert_marked(&stream, &marked(&stream, BIG, 2)?, 2)?;
        assert_marked(&stream, &live, 1)
    });
}

#[test]
fn a_buffer_drops_on_a_thread_with_no_context() {
    on_device(|rig| {
        let [stream] = rig.streams();
        let buffer = marked(&stream, BIG, 1)?;
        let cuda = rig.cuda.clone();
        let elsewhere = thread::spawn(move || {
            drop((stream, buffer));
            cuda.empty_cache()
        });
        elsewhere.join().unwrap()?;
        assert_eq!(rig.cuda.stats().reserved_bytes, 0);
        Ok(())
    });
}

/// Threads pass marked buffers round while the limit keeps the cache moving memory between their streams.
#[test]
fn threads_and_streams_never_see_each_others_bytes() {
    on_device(|rig| {
        let streams = rig.streams::<4>();
        let shared = std::sync::Mutex::new(VecDeque::<(Buffer<u8>, u8)>::new());
        rig.cuda.set_limit(Some(96 * MIB))?;
        let work = |seed| -> Result<()> {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut samples = Vec::new();
            for _ in 0..300 {
                let (stream, value) = (&streams[random.usize(..4)], random.u8(..));
                match marked(stream, 256 + (random.usize(..24 * MIB) >> (6 * random.usize(..3))), value) {
                    Err(Error::OutOfMemory(_)) => {}
                    outcome => shared.lock().unwrap().push_back((outcome?, value)),
                }
                let mut queue = shared.lock().unwrap();
                let oldest = (queue.len() > 5).then(|| queue.pop_front().unwrap());
                drop(queue);
                if let Some((buffer, value)) = oldest {
                    samples
                        .extend(sample(&streams[random.usize(..4)], &buffer).ok().map(|ends| (ends, value)));
                }
                if random.usize(..20) == 0 {
                    rig.standin.inspect(|gpu| gpu.run_until(gpu.report().now.saturating_sub(50)));
                }
            }
            assert!(samples.len() > 100);
            samples.iter().try_for_each(|(ends, value)| assert_marked(&streams[0], ends, *value))
        };
        thread::scope(|scope| {
            [1, 2, 3]
                .map(|seed| scope.spawn(move || work(seed)))
                .into_iter()
                .try_for_each(|it| it.join().unwrap())
        })
    });
}
