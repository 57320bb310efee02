//! Handing the process over as we got it, but for the environment.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, process};

use super::{Failure, Options, library, profile, program};

/// What Rust's runtime changes before `main`.
struct Inherited {
    sigpipe: libc::sighandler_t,
    is_closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_THE_RUNTIME: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: these only ask, and zeros are a valid `sigaction`.
        let inherited = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            Inherited {
                sigpipe: action.sa_sigaction,
                is_closed: [0, 1, 2].map(|stream| libc::fcntl(stream, libc::F_GETFD) < 0),
            }
        };
        _ = INHERITED.set(inherited);
    }
    note
};

/// Returns only if the program could not be started.
pub fn run(options: &Options) -> Failure {
    let error = match prepare(options) {
        Ok(mut command) => command.exec(),
        Err(message) => return message.into(),
    };
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Failure { message: format!("cannot run {}: {error}", options.command[0].display()), status }
}

fn prepare(options: &Options) -> Result<Command, String> {
    let is_sanitized = program::check(&options.command[0])? == program::Malloc::Sanitizers;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    if is_sanitized {
        if options.limit.is_some() || options.stats || options.profile.is_some() {
            return Err("this program has a sanitizer, so it cannot have the heap's options".into());
        }
        _ = writeln!(io::stderr(), "tensorheap: this program has a sanitizer, so it runs without the heap");
        return Ok(as_inherited(command));
    }
    if !library::is_preloaded()? {
        let mut preload = OsString::from(library::find()?);
        if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
            preload.extend([":".into(), others]);
        }
        command.env("LD_PRELOAD", preload);
    }
    if let Some(path) = &options.profile {
        profile::supervise(&mut command, path)
            .map_err(|error| format!("cannot write a profile to {}: {error}", path.display()))?;
    }
    // The library knows the command from its children by its process, which is ours.
    let id = process::id().to_string();
    command.env("TENSORHEAP_RUN", &id).envs(options.stats.then_some(("TENSORHEAP_RUN_STATS", &id)));
    command.envs(options.limit.map(|limit| ("TENSORHEAP_LIMIT", limit.0.to_string())));
    Ok(as_inherited(command))
}

fn as_inherited(mut command: Command) -> Command {
    // SAFETY: `exec` does not fork, and the descriptors are ones that the runtime opened on `/dev/null`.
    unsafe {
        command.pre_exec(|| {
            if let Some(Inherited { sigpipe, is_closed }) = INHERITED.get() {
                libc::signal(libc::SIGPIPE, *sigpipe);
                (0..)
                    .zip(is_closed)
                    .filter(|(_, is_closed)| **is_closed)
                    .for_each(|(stream, _)| _ = libc::close(stream));
            }
            Ok(())
        });
    }
    command
}
