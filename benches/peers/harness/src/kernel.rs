//! Conditions that a workload can put its process under.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, c_ulong, sock_filter};
use std::io;

/// Refuses `MREMAP_DONTUNMAP` from now on, as kernels before 5.7 and some sandboxes do.
pub fn forbid_moving_pages() {
    const CALL: u32 = 0;
    const FOURTH_ARGUMENT: u32 = 40;
    let step = |code: u32, k, skip_if_false| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, CALL, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_mremap as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, FOURTH_ARGUMENT, 0),
        step(BPF_JMP | BPF_JSET, libc::MREMAP_DONTUNMAP as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let [on, unused]: [c_ulong; 2] = [1, 0];
    // SAFETY: the kernel copies the program, which is alive.
    let filtered = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, c_ulong::from(libc::SECCOMP_MODE_FILTER), &program) == 0
    };
    assert!(filtered, "seccomp: {}", io::Error::last_os_error());
}

/// Locks all of the process's memory, present and future. It needs `ulimit -l unlimited`, or root.
pub fn lock_all_pages() {
    // SAFETY: it changes no contents.
    let locked = unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) == 0 };
    assert!(locked, "mlockall: {}", io::Error::last_os_error());
}
