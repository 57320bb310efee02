//! The kernel allows a process 65,530 mappings by default.

use std::hint::black_box;
use std::ptr;

use fastrand::Rng;

use super::isolation::isolated;
use super::kernel::exercise_the_pages;
use super::process::{mapping_count, peak_resident, status};
use super::{blocks, drop_every_other};
use crate::block::Block;
use crate::{KIB, MIB};

/// Adds mappings of the program's own until there are `count` more or the kernel refuses, and then gives
/// up the last `spare`.
fn crowd(count: usize, spare: usize) {
    // SAFETY: a new mapping, which nothing else uses, is cut into pages that cannot merge.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start = libc::mmap(ptr::null_mut(), count * page, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        let refused =
            |&index: &usize| libc::mprotect(start.byte_add(index * page), page, libc::PROT_READ) != 0;
        let kept = (0..count).step_by(2).find(refused).unwrap_or(count) - spare;
        libc::munmap(start.byte_add(kept * page), (count - kept) * page);
    }
}

#[test]
fn mapping_count_stays_low_after_a_checkerboard_of_frees() {
    isolated(|| {
        let before = mapping_count();
        let mut held = blocks(600, 132 * KIB);
        drop_every_other(&mut held);
        tensorheap::trim();
        assert!(mapping_count() < before + 60, "{before}, then {}", mapping_count());
    });
}

#[test]
fn mapping_count_and_addresses_level_off_while_pages_keep_moving() {
    isolated(|| {
        let (before, mut rng) = (mapping_count(), Rng::with_seed(1));
        let mut held: [Vec<u8>; 12] = Default::default();
        for _ in 0..20_000 {
            let mut block = Vec::with_capacity(rng.usize(200 * KIB..16 * MIB));
            // Untouched mappings would merge.
            block.spare_capacity_mut().chunks_mut(2 * MIB).for_each(|frame| _ = frame[0].write(1));
            held[rng.usize(..12)] = black_box(block);
        }
        let (added, stats) = (mapping_count() - before, tensorheap::stats());
        assert!(added < 300 && stats.mapped_bytes < 3 * stats.peak_bytes, "{added} and {stats:?}");
    });
}

#[test]
fn mapping_count_at_the_kernels_limit_harms_no_block() {
    isolated(|| {
        // Room enough that the heap needs no new mapping for its own sake.
        drop(black_box(Vec::<u8>::with_capacity(512 * MIB)));
        let _keeps_trim_from_unmapping_it = black_box(Vec::<u8>::with_capacity(600 * MIB));
        exercise_the_pages();
        crowd(70_000, 4);
        exercise_the_pages();
    });
}

#[test]
fn pages_still_move_in_a_process_with_many_mappings_of_its_own() {
    isolated(|| {
        crowd(20_000, 0);
        // Each of these is charged for mappings, so that they come to be counted.
        for _ in 0..3000 {
            drop(black_box(Vec::<u8>::with_capacity(12 * MIB)));
            tensorheap::trim();
        }
        let (mut growing, _obstacle) = (Block::new(64 * MIB), Block::new(16 * MIB));
        assert!(growing.resize(66 * MIB) && peak_resident() < 100 * MIB, "{}", peak_resident());
    });
}

#[test]
fn sparse_tables_leak_no_addresses_in_a_process_with_many_mappings() {
    isolated(|| {
        crowd(17_000, 0);
        let tables = |count| (0..count).for_each(|_| drop(black_box(vec![0u8; 8 * MIB])));
        tables(10);
        let before = status("VmSize:");
        tables(5000);
        assert!(status("VmSize:") < before + 64 * MIB, "{before}, then {}", status("VmSize:"));
    });
}
