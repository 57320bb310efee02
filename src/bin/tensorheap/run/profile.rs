//! `--profile`: the program runs in a child, and samples into memory that we share. So there is a profile however it
//! ends, the kernel's out-of-memory killer included.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::process::{self, Command};
use std::{io, mem, ptr};

use libc::{c_int, pid_t};

/// Those that are sent to ask something of a program. The others act on us as usual, and it dies if we do.
const PASSED_ON: [c_int; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM];

/// Returns in a child, which is to become `command`. This process waits for it, writes `path`, and ends as it did.
pub fn supervise(command: &mut Command, path: &Path) -> io::Result<()> {
    // Better now than after a run of days.
    let existed = path.symlink_metadata().is_ok();
    File::options().append(true).create(true).open(path)?;
    if !existed {
        fs::remove_file(path)?;
    }
    let parent = process::id();
    // SAFETY: this process has one thread, the descriptor is new, and zeros are valid sets and actions.
    unsafe {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        let samples = File::from_raw_fd(check(libc::memfd_create(c"samples".as_ptr(), flags))?);
        let (mut awaited, mut inherited) = mem::zeroed();
        PASSED_ON
            .iter()
            .chain(&[libc::SIGCHLD])
            .for_each(|&signal| _ = libc::sigaddset(&mut awaited, signal));
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut inherited);
        // If it were ignored, the exit status would be lost.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let child = check(libc::fork())?;
        if child == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &inherited, ptr::null_mut());
            let place = format!("{}:/proc/{parent}/fd/{}", process::id(), samples.as_raw_fd());
            command.env("TENSORHEAP_RUN_PROFILE", place);
            return Ok(());
        }
        let status = wait(child, &awaited);
        // The only process that wrote to them has ended. Signals stay blocked: they were meant for it.
        let is_written = tensorheap::profile::report_from(&samples, path);
        end_as(status, is_written)
    }
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Passes signals on until the child has ended, and returns its status. They must be blocked.
fn wait(child: pid_t, signals: &libc::sigset_t) -> c_int {
    let mut status = 0;
    // SAFETY: zeros are a valid description, and the child's number is its own until it has been waited for.
    unsafe {
        while libc::waitpid(child, &mut status, libc::WNOHANG) == 0 {
            let mut sent: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(signals, &mut sent);
            // A terminal signals the child too, but hangs up on a session's leader alone. A timer that was set
            // before `exec` has stayed with us.
            let is_for_us_alone = sent.si_code <= 0 && sent.si_pid() != child
                || signal == libc::SIGALRM
                || signal == libc::SIGHUP && libc::getsid(0) == libc::getpid();
            if PASSED_ON.contains(&signal) && is_for_us_alone {
                libc::kill(child, signal);
            }
        }
    }
    status
}

fn end_as(status: c_int, is_written: bool) -> ! {
    if libc::WIFSIGNALED(status) {
        let signal = libc::WTERMSIG(status);
        // SAFETY: zeros are a valid set. A core file of ours would replace the program's.
        unsafe {
            let mut fatal = mem::zeroed();
            libc::sigaddset(&mut fatal, signal);
            libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong);
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &fatal, ptr::null_mut());
        }
        process::exit(128 + signal);
    }
    process::exit(if status == 0 && !is_written { 125 } else { libc::WEXITSTATUS(status) })
}
