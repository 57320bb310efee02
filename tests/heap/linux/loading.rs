//! The heap inside a shared library, such as a Python extension.

use std::ffi::{CStr, CString, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Barrier;
use std::time::Duration;
use std::{env, fs, thread};

use super::isolation::isolated;
use super::process::{in_forked_child, resident, status};
use super::{eventually, touched};
use crate::MIB;

/// `cargo test` builds it with the other examples, unless it is told to build only some targets.
fn plugin_path() -> PathBuf {
    let program = env::current_exe().unwrap();
    let path = program.parent().unwrap().with_file_name("examples/libheap_test_plugin.so");
    if !path.exists() {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--quiet", "--no-default-features", "--example", "heap_test_plugin"]);
        assert!(build.args((!cfg!(debug_assertions)).then_some("--release")).status().unwrap().success());
    }
    path
}

struct Plugin {
    handle: *mut c_void,
    work: extern "C" fn(usize) -> usize,
}

impl Plugin {
    fn open(path: &Path) -> Self {
        let path = CString::new(path.as_os_str().as_encoded_bytes()).unwrap();
        // SAFETY: the library is `plugin.rs`, whose `work` has this type.
        unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!handle.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
            let work: Option<extern "C" fn(usize) -> usize> =
                std::mem::transmute(libc::dlsym(handle, c"work".as_ptr()));
            Self { handle, work: work.unwrap() }
        }
    }

    fn close(self) {
        // SAFETY: the handle is open, and `work` is not called again.
        assert_eq!(unsafe { libc::dlclose(self.handle) }, 0);
    }
}

#[test]
fn dlopen_takes_twenty_copies_into_a_threaded_host() {
    let original = plugin_path();
    isolated(|| {
        let (requests, queue) = std::sync::mpsc::channel::<extern "C" fn(usize) -> usize>();
        let older_thread = thread::spawn(move || queue.into_iter().filter(|work| work(1000) > 0).count());
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let copies = (0..20).map(|index| {
            let path = folder.join(format!("plugin-{}-{index}.so", std::process::id()));
            fs::copy(&original, &path).unwrap();
            let plugin = Plugin::open(&path);
            fs::remove_file(path).unwrap();
            requests.send(plugin.work).unwrap();
            // Each has a heap of its own, so the peaks can fall.
            let bytes = (22 - index) * MIB / 5;
            assert!((bytes..bytes + 2 * MIB).contains(&(plugin.work)(bytes)));
            plugin
        });
        let copies: Vec<_> = copies.collect();
        in_forked_child(|| assert!(copies.iter().all(|plugin| (plugin.work)(MIB / 4) > 0)));
        drop(requests);
        assert_eq!(older_thread.join().unwrap(), 20);
    });
}

#[test]
fn dlclose_is_survived_by_a_thread_that_exits_later_and_by_the_background_thread() {
    let path = plugin_path();
    isolated(|| {
        let (plugin, turn) = (Plugin::open(&path), Barrier::new(2));
        let work = plugin.work;
        thread::scope(|scope| {
            let user = scope.spawn(|| {
                work(48 * MIB);
                turn.wait();
                turn.wait();
            });
            turn.wait();
            plugin.close();
            turn.wait();
            user.join().unwrap();
        });
        in_forked_child(|| {});
        eventually(|| resident() < 8 * MIB && status("Threads:") == 2);
    });
}

/// `dlopen` waits for this thread, and holds the lock that `pthread_create` needs.
#[test]
fn the_heap_grows_in_dl_iterate_phdr_beside_dlopen() {
    static INSIDE: Barrier = Barrier::new(2);
    extern "C" fn grow(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        INSIDE.wait();
        thread::sleep(Duration::from_millis(200));
        touched(64 * MIB).leak();
        1
    }
    let path = plugin_path();
    isolated(|| {
        let opener = thread::spawn(move || {
            INSIDE.wait();
            Plugin::open(&path).close();
        });
        // SAFETY: the callback uses no data.
        unsafe { libc::dl_iterate_phdr(Some(grow), std::ptr::null_mut()) };
        opener.join().unwrap();
        // The background thread starts at the next chance.
        drop(touched(64 * MIB));
        eventually(|| status("Threads:") == 3);
    });
}
