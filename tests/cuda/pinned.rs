//! Pinned host memory and asynchronous copies.

use tensorheap::Error;

use crate::rig::{MIB, with_pages};

#[test]
fn a_round_trip_does_not_block_until_it_is_waited_for() {
    with_pages(|rig| {
        let [up, down] = rig.streams();
        let (mut from, to) = (rig.cuda.alloc_pinned::<u32>(1000)?, rig.cuda.alloc_pinned(1000)?);
        from.fill_with(|index| index as u32);
        let mut buffer = up.alloc(1000)?;
        let upload = up.upload(from, &mut buffer)?;
        let download = down.download(&buffer, to)?;
        if rig.standin.is_some() {
            assert!(!upload.is_done()? && !download.is_done()?);
        }
        drop(buffer);
        assert!(download.wait()?.iter().eq(0..1000));
        assert!(upload.is_done()?);
        Ok(())
    });
}

#[test]
fn a_dropped_transfer_keeps_its_bytes_until_the_copy_is_done() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let (mut first, mut buffer) = (rig.cuda.alloc_pinned::<u8>(5000)?, stream.alloc(5000)?);
        first.fill_with(|_| 1);
        let stall = rig.stall(&stream);
        drop(stream.upload(first, &mut buffer)?);
        stall.assert_lasts();
        rig.cuda.alloc_pinned::<u8>(5000)?.copy_from_slice(&[2; 5000])?;
        rig.cuda.empty_cache()?;
        assert_eq!(stream.cudarc().clone_dtoh(&buffer)?, [1; 5000]);
        Ok(())
    });
}

#[test]
fn buffers_of_about_one_size_share_a_block() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        for len in 900_000..900_020 {
            drop(stream.upload(rig.cuda.alloc_pinned::<u8>(len)?, &mut stream.alloc(len)?)?);
            stream.synchronize()?;
        }
        let stats = rig.cuda.pinned_stats();
        assert_eq!((stats.reserved_bytes, stats.cached_bytes), (7 * MIB / 8, 7 * MIB / 8));
        Ok(())
    });
}

#[test]
fn pinned_memory_stays_bounded_when_the_host_runs_ahead() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let mut buffer = stream.alloc::<u8>(64 * MIB)?;
        let stall = rig.stall(&stream);
        for batch in 0..6 {
            if batch == 1 {
                stall.assert_lasts();
            }
            stream.upload(rig.cuda.alloc_pinned(64 * MIB)?, &mut buffer)?;
        }
        assert!(rig.cuda.pinned_stats().reserved_bytes <= 256 * MIB);
        Ok(())
    });
}

#[test]
fn odd_lengths_are_refused_or_harmless() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let mismatch = stream.upload(rig.cuda.alloc_pinned::<u8>(3)?, &mut stream.alloc(2)?);
        assert!(matches!(mismatch, Err(Error::Shape(_))));
        assert!(matches!(rig.cuda.alloc_pinned::<u64>(usize::MAX), Err(Error::Shape(_))));
        assert!(stream.download(&stream.alloc::<u8>(0)?, rig.cuda.alloc_pinned(0)?)?.wait()?.is_empty());
        Ok(())
    });
}
