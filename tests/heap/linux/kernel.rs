//! A kernel that will not do all that it is asked.

use fastrand::Rng;
use libc::{c_int, c_long, c_ulong, sock_filter};

use super::isolation::{isolated, isolated_with};
use super::process::resident;
use super::{blocks, drop_every_other};
use crate::block::{Block, layout};
use crate::shelf::{Shelf, mixed_size};
use crate::{KIB, MIB};

/// From now on this system call fails in this thread, and in those that it starts.
pub fn refuse(call: c_long, errno: c_int) {
    refuse_if(0, call as u32, call, libc::SECCOMP_RET_ERRNO | errno as u32);
}

fn refuse_advice(advice: u32) {
    const THIRD_ARGUMENT: u32 = 32;
    refuse_if(THIRD_ARGUMENT, advice, libc::SYS_madvise, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32);
}

/// Takes the `action` on a call if the word at `offset` in its description is `value`.
fn refuse_if(offset: u32, value: u32, call: c_long, action: u32) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 3, call as u32),
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, value),
        step(libc::BPF_RET | libc::BPF_K, 0, action),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    switch_on(libc::PR_SET_NO_NEW_PRIVS);
    // SAFETY: the kernel copies the program, which is alive.
    let outcome =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, c_ulong::from(libc::SECCOMP_MODE_FILTER), &program) };
    assert_eq!(outcome, 0);
}

fn switch_on(option: c_int) {
    let [on, unused]: [c_ulong; 2] = [1, 0];
    // SAFETY: it passes no pointer.
    assert_eq!(unsafe { libc::prctl(option, on, unused, unused, unused) }, 0);
}

/// Has pages moved, remapped, purged and unmapped, and checks all contents.
pub fn exercise_the_pages() {
    let mut held = blocks(6, 6 * MIB);
    drop_every_other(&mut held);
    held.push(Block::zeroed(layout(14 * MIB, 1)));
    assert!(held[0].resize(16 * MIB));
    held.truncate(1);
    tensorheap::trim();
    let shelf = Shelf::new();
    shelf.churn(&mut Rng::with_seed(1), 500, mixed_size);
    shelf.clear();
}

#[test]
fn mremap_may_be_missing() {
    isolated(|| {
        refuse(libc::SYS_mremap, libc::EINVAL);
        exercise_the_pages();
    });
}

#[test]
fn mremap_and_munmap_may_start_to_fail() {
    isolated(|| {
        exercise_the_pages();
        refuse(libc::SYS_mremap, libc::ENOMEM);
        refuse(libc::SYS_munmap, libc::ENOMEM);
        exercise_the_pages();
    });
}

#[test]
fn madvise_may_fail() {
    isolated(|| {
        refuse(libc::SYS_madvise, libc::EINVAL);
        exercise_the_pages();
    });
}

#[test]
fn the_calls_that_look_at_pages_and_threads_may_be_refused() {
    isolated(|| {
        for call in [libc::SYS_mincore, libc::SYS_process_vm_readv, libc::SYS_membarrier, libc::SYS_msync] {
            refuse(call, libc::EPERM);
        }
        exercise_the_pages();
        tensorheap::trim();
        assert!(resident() < 8 * MIB, "{}", resident());
    });
}

#[test]
fn a_service_that_mincore_would_kill_lives_and_stays_lean() {
    isolated_with(&[("INVOCATION_ID", "1")], "", || {
        refuse_if(0, libc::SYS_mincore as u32, libc::SYS_mincore, libc::SECCOMP_RET_KILL_PROCESS);
        let mut cache = Vec::from_iter((0..256).map(|_| vec![0u8; 4 * MIB]));
        cache.iter_mut().for_each(|block| block[..100 * KIB].fill(1));
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert!(resident() < 96 * MIB, "{}", resident());
        exercise_the_pages();
    });
}

#[test]
fn under_mlockall_blocks_stay_locked_and_trim_gives_back() {
    isolated(|| {
        // SAFETY: it changes no contents.
        if unsafe { libc::geteuid() != 0 || libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) != 0 } {
            return println!("skipped: it takes privileges");
        }
        let before = resident();
        let mut held = blocks(8, 8 * MIB);
        drop_every_other(&mut held);
        held.push(Block::new(20 * MIB));
        held.extend(blocks(4, 8 * MIB));
        // SAFETY: it does nothing to private memory, but refuses any that is locked.
        let is_locked = |page: *mut u8| unsafe { libc::msync(page.cast(), 1, libc::MS_INVALIDATE) != 0 };
        for block in &held {
            let frames = (0..block.len() - 2 * MIB).step_by(2 * MIB);
            let mut starts =
                frames.map(|offset| block.as_ptr().map_addr(|at| (at + offset).next_multiple_of(2 * MIB)));
            assert!(starts.all(is_locked));
        }
        drop(held);
        tensorheap::trim();
        assert!(resident() < before + 16 * MIB, "{before}, then {}", resident());
    });
}

#[test]
fn proc_and_sys_may_be_unreadable() {
    isolated(|| {
        refuse(libc::SYS_openat, libc::ENOENT);
        exercise_the_pages();
    });
}

#[test]
fn huge_pages_may_be_off_for_the_process() {
    isolated(|| {
        switch_on(libc::PR_SET_THP_DISABLE);
        exercise_the_pages();
    });
}

#[test]
fn where_no_thread_can_start_a_spike_goes_back_at_once() {
    isolated(|| {
        refuse(libc::SYS_clone3, libc::EAGAIN);
        refuse(libc::SYS_clone, libc::EAGAIN);
        drop(Block::new(48 * MIB));
        assert!(resident() < 8 * MIB, "{}", resident());
    });
}

#[test]
fn zeroing_holds_for_locked_pages_that_cannot_be_purged() {
    isolated(|| {
        let (locked, _fence, other) = (Block::new(MIB), Block::new(MIB), Block::new(12 * MIB));
        // SAFETY: the range is in the block, and locking changes no contents.
        assert_eq!(unsafe { libc::mlock(locked.as_ptr().add(256 * KIB).cast(), 32 * KIB) }, 0);
        let places = [256 * KIB, 272 * KIB].map(|offset| locked.as_ptr().addr() + offset);
        drop((locked, other));
        // As before Linux 5.18.
        refuse_advice(24);
        tensorheap::trim();
        assert!(resident() < 6 * MIB, "the other pages still go back");
        let zeroed: Vec<_> = (0..80).map(|_| Block::zeroed(layout(200 * KIB, 1))).collect();
        let is_reused =
            |place: usize| zeroed.iter().any(|block| place.wrapping_sub(block.as_ptr().addr()) < block.len());
        assert!(places.into_iter().any(is_reused));
    });
}
