//! The heap holds little more than what the program has touched, as the system's allocator does.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;

use fastrand::Rng;

use super::footprint::huge_bytes;
use super::isolation::{isolated, isolated_with};
use super::process::{peak_resident, resident};
use super::{blocks, eventually, touched};
use crate::block::{Block, is_all};
use crate::{KIB, MIB};

/// What is promised at the peak and when idle, beyond a tenth more than was touched.
const SPARE: usize = 64 * MIB;

/// With the background thread and without.
#[track_caller]
fn peaks_near(touched: usize, program: fn()) {
    for thread in ["1", "0"] {
        isolated_with(&[("TENSORHEAP_BACKGROUND_THREAD", thread)], "", || {
            program();
            // How far a writer gets between two audits depends on the scheduler, and other tests are running.
            let late = if thread == "1" { 2 * SPARE } else { 0 };
            assert!(peak_resident() < touched + touched / 10 + SPARE + late, "{}", peak_resident());
        });
    }
}

fn zeroed(size: usize) -> Vec<u8> {
    black_box(vec![0; size])
}

fn spare_vecs() -> Vec<Vec<u8>> {
    let roomy = |_| {
        let mut block = Vec::with_capacity(MIB);
        block.resize(3 * KIB, 1);
        black_box(block)
    };
    (0..1000).map(roomy).collect()
}

fn scattered(rng: &mut Rng, size: usize) -> Vec<u8> {
    let mut table = zeroed(size);
    (0..1000).for_each(|_| table[rng.usize(..size)] += 1);
    black_box(table)
}

#[test]
fn a_kv_cache_costs_what_is_written_also_after_dense_weights() {
    peaks_near(80 * MIB, || {
        let _weights: Vec<_> = (0..16).map(|_| touched(4 * MIB)).collect();
        let mut cache: Vec<_> = (0..500).map(|_| zeroed(4 * MIB)).collect();
        for token in 0..8 {
            cache.iter_mut().for_each(|block| block[token * 4 * KIB..][..4 * KIB].fill(1));
        }
        assert!(
            cache.iter().all(|block| is_all(&block[..32 * KIB], 1) && is_all(&block[32 * KIB..64 * KIB], 0))
        );
    });
}

#[test]
fn spare_capacity_costs_what_is_written() {
    peaks_near(8 * MIB, || drop(spare_vecs()));
}

#[test]
fn a_sparse_table_costs_what_is_written() {
    peaks_near(4 * MIB, || drop(scattered(&mut Rng::with_seed(1), 2048 * MIB)));
}

#[test]
fn sparse_blocks_do_not_soak_up_the_pages_of_dense_ones() {
    peaks_near(36 * MIB, || {
        let layer = |_| {
            drop(touched(32 * MIB));
            let mut cache = zeroed(30 * MIB);
            cache[0] = 1;
            cache
        };
        black_box((0..30).map(layer).collect::<Vec<_>>());
    });
}

#[test]
fn vectors_that_grow_in_turns_leave_their_room_unused() {
    peaks_near(220 * MIB, || {
        let mut vectors = vec![Vec::<u8>::new(); 200];
        (0..70).for_each(|_| vectors.iter_mut().for_each(|vector| vector.extend_from_slice(&[1; 16 * KIB])));
        assert!(resident() < 220 * MIB * 11 / 10 + SPARE, "{}", resident());
    });
}

#[test]
fn spare_capacity_does_not_keep_the_pages_of_a_spike() {
    isolated(|| {
        drop(touched(400 * MIB));
        let _vectors = spare_vecs();
        eventually(|| resident() < 8 * MIB + SPARE);
    });
}

#[test]
fn dense_blocks_get_huge_pages_again_after_sparse_ones() {
    isolated(|| {
        let _first = touched(16 * MIB);
        if huge_bytes() == 0 {
            return println!("skipped: this kernel gives no huge pages");
        }
        let (_sparse, mut dense) = (spare_vecs(), Vec::new());
        let before = huge_bytes();
        while huge_bytes() < before + 64 * MIB {
            dense.push(touched(MIB));
            assert!(dense.len() < 1000);
        }
    });
}

#[test]
fn looking_at_a_block_is_safe_while_its_owner_protects_it() {
    isolated(|| {
        let mut block = Vec::<u8>::with_capacity(200 * MIB);
        let (start, len) = (block.as_mut_ptr().map_addr(|at| at.next_multiple_of(2 * MIB)), 8 * MIB);
        // SAFETY: the range is in the block, and is not used while it is protected.
        unsafe {
            start.write_bytes(7, len);
            libc::mprotect(start.cast(), len, libc::PROT_NONE);
            tensorheap::trim();
            libc::mprotect(start.cast(), len, libc::PROT_READ | libc::PROT_WRITE);
            assert!(is_all(std::slice::from_raw_parts(start, len), 7));
        }
    });
}

#[test]
fn trim_gives_back_the_pages_between_scattered_survivors() {
    isolated(|| {
        let mut rng = Rng::with_seed(1);
        let mut records = blocks(100_000, 900);
        records.retain(|_| rng.u8(..100) == 0);
        records.shrink_to_fit();
        tensorheap::trim();
        assert!(resident() < 10 * MIB && tensorheap::stats().cached_bytes < 8 * MIB, "{}", resident());
        // A huge page that is only partly given back stays with the kernel.
        assert!(huge_bytes() <= 2 * MIB);
        records.extend(blocks(50_000, 900));
    });
}

#[test]
fn the_caches_of_sleeping_threads_go_back_with_trim_and_without() {
    for trims in ["yes", "no"] {
        isolated_with(&[("TRIMS", trims)], "", || {
            let step = Barrier::new(101);
            let fill_the_cache = || {
                step.wait();
                let sizes = (1..=32).map(|step| step * step * 128);
                let held: Vec<_> = sizes
                    .map(|size| (0..(32 * KIB / size).max(1)).map(|_| Block::new(size)).collect::<Vec<_>>())
                    .collect();
                step.wait();
                drop(held);
                step.wait();
                step.wait();
            };
            thread::scope(|scope| {
                (0..100).for_each(|_| _ = scope.spawn(fill_the_cache));
                (0..3).for_each(|_| _ = step.wait());
                let outcome = std::panic::catch_unwind(|| match trims {
                    "yes" => assert!(resident() > 100 * MIB && (tensorheap::trim(), resident()).1 < 16 * MIB),
                    _ => eventually(|| resident() < 40 * MIB),
                });
                step.wait();
                outcome.unwrap();
            });
        });
    }
}
