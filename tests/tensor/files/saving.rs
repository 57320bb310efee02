//! A save replaces a file whole, or not at all.

use super::*;
use std::time::{Duration, SystemTime};

#[test]
fn a_strided_tensor_larger_than_the_staging_buffer_is_saved_whole() {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let wide = Tensor::from_fn(&[2, 1, 999], |index| index as u64).broadcast(&[2, 600, 999]).unwrap();
    save_npy(&file, &wide).unwrap();
    assert!(read_npy(&file).unwrap().downcast::<u64>().unwrap() == wide.optimize());
}

#[test]
fn a_refused_save_leaves_the_old_file_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let (path, tensor) = (folder.path().join("model"), Tensor::<u8>::zeros(&[1]));
    fs::write(&path, "old").unwrap();
    for names in [["x", "x"], ["x", "__metadata__"]] {
        assert!(
            message(save_safetensors(&path, names.map(|name| (name, &tensor)), &[])).contains("is taken")
        );
    }
    assert!(save_npy(folder.path().join("absent/x.npy"), &tensor).is_err());
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".to_vec(), 1));
}

#[test]
#[cfg(unix)]
fn saving_follows_a_link_and_keeps_the_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let (real, link) = (folder.path().join("real"), folder.path().join("link"));
    fs::write(&real, "old").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&real, &link).unwrap();
    save_npy(&link, &Tensor::<u8>::zeros(&[3])).unwrap();
    assert_eq!(
        (read_npy(&real).unwrap().len(), fs::metadata(&real).unwrap().permissions().mode() & 0o777),
        (3, 0o640)
    );
}

#[test]
#[cfg(unix)]
fn saving_keeps_whom_the_permissions_are_about() {
    use std::os::unix::fs::{MetadataExt, chown};
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let owners = || fs::metadata(&path).map(|file| (file.uid(), file.gid())).unwrap();
    // Only root can give a file away.
    _ = chown(&path, Some(1234), Some(5678));
    let before = owners();
    save_npy(&path, &Tensor::<u8>::zeros(&[3])).unwrap();
    assert_eq!(owners(), before);
}

#[test]
#[cfg(unix)]
fn saving_follows_links_to_a_new_file_but_not_round_a_ring() {
    let folder = tempfile::tempdir().unwrap();
    let (at, tensor) = (|name| folder.path().join(name), Tensor::full(&[], 7u8));
    fs::create_dir(at("disk")).unwrap();
    for (link, to) in [("latest", "disk/link"), ("disk/link", "../disk/new"), ("ring", "ring")] {
        std::os::unix::fs::symlink(to, at(link)).unwrap();
    }
    save_npy(at("latest"), &tensor).unwrap();
    assert_eq!(values(read_npy(at("disk/new"))), [7.0]);
    assert!(save_npy(at("ring"), &tensor).is_err() && at("ring").is_symlink() && at("latest").is_symlink());
}

#[test]
fn a_new_file_has_the_usual_permissions_and_any_length_of_name() {
    let folder = tempfile::tempdir().unwrap();
    let (ours, usual) = (folder.path().join("x".repeat(255)), folder.path().join("usual"));
    save_npy(&ours, &Tensor::<u8>::zeros(&[3])).unwrap();
    fs::write(&usual, "").unwrap();
    assert_eq!(fs::metadata(ours).unwrap().permissions(), fs::metadata(usual).unwrap().permissions());
}

#[test]
fn a_full_budget_does_not_stop_a_save() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let memory = Budgeted::new(TensorHeap, Budget::new(4 * 300 * 200));
    let turned = Tensor::from_fn_in(&[300, 200], |index| index as u32, memory).transpose(0, 1).unwrap();
    save_npy(&path, &turned).unwrap();
    assert!(read_npy(&path).unwrap().downcast::<u32>().unwrap() == turned);
}

#[test]
fn racing_saves_all_succeed_and_readers_see_whole_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("shared.npy");
    std::thread::scope(|scope| {
        for value in 1..=4u8 {
            scope.spawn(move || {
                for _ in 0..10 {
                    save_npy(path, &Tensor::full(&[10_000], value)).unwrap();
                    let found = values(read_npy(path));
                    assert_eq!(found, [found[0]; 10_000]);
                }
            });
        }
    });
    assert_eq!(names_in(folder.path()), ["shared.npy"]);
}

/// Saves in a process whose files may not pass 4 KiB. At that size it dies on the spot, or the write fails.
#[cfg(target_os = "linux")]
fn save_into_a_wall(path: &Path, dies: bool) {
    const DIED: i32 = libc::SIGXFSZ;
    const FAILED: i32 = 1;
    let status = in_child(|| {
        // SAFETY: a handler may call `_exit`.
        unsafe {
            libc::signal(libc::SIGXFSZ, if dies { libc::_exit as *const () as usize } else { libc::SIG_IGN });
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 4096, rlim_max: 4096 });
        }
        if save_npy(path, &Tensor::<u8>::zeros(&[100_000])).is_err() { FAILED } else { 0 }
    });
    assert_eq!(status, if dies { DIED } else { FAILED });
}

#[test]
#[cfg(target_os = "linux")]
fn a_killed_save_leaves_the_old_file_and_the_next_removes_its_draft() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.npy");
    save_npy(&path, &Tensor::full(&[], 7u8)).unwrap();
    for (dies, files_left) in [(false, 1), (true, 2), (true, 2)] {
        save_into_a_wall(&path, dies);
        assert_eq!((values(read_npy(&path)), names_in(folder.path()).len()), (vec![7.0], files_left));
    }
    save_npy(&path, &Tensor::full(&[], 8u8)).unwrap();
    assert_eq!(names_in(folder.path()), ["weights.npy"]);
}

#[test]
fn another_files_draft_is_removed_once_it_is_old_and_unlocked() {
    let folder = tempfile::tempdir().unwrap();
    let leave = |name: &str, hours: u64| {
        let file = fs::File::create(folder.path().join(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
        file
    };
    drop([leave(".tensorheap-dead.tmp", 25), leave(".tensorheap-new.tmp", 1), leave("other.tmp", 25)]);
    let slow = leave(".tensorheap-slow.tmp", 25);
    slow.lock().unwrap();
    save_npy(folder.path().join("x"), &Tensor::full(&[], 8u8)).unwrap();
    assert_eq!(names_in(folder.path()), [".tensorheap-new.tmp", ".tensorheap-slow.tmp", "other.tmp", "x"]);
}

/// Stands in for C's `fsync` and `fchmod`, in this whole program.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod syncing {
    use super::*;
    use std::cell::RefCell;

    /// Sees each file that this thread syncs, and gives the call's error number, or 0.
    type Watcher = Box<dyn FnMut(&Path) -> i32>;
    thread_local!(static WATCHER: RefCell<Option<Watcher>> = const { RefCell::new(None) });

    #[unsafe(no_mangle)]
    extern "C" fn fsync(descriptor: i32) -> i32 {
        let file = || fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap();
        let error = WATCHER.with_borrow_mut(|watcher| watcher.as_mut().map_or(0, |watch| watch(&file())));
        // SAFETY: this thread's own `errno`.
        unsafe { *libc::__errno_location() = error };
        -i32::from(error != 0)
    }

    thread_local!(static MODES_ARE_FIXED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

    #[unsafe(no_mangle)]
    extern "C" fn fchmod(descriptor: i32, mode: u32) -> i32 {
        // SAFETY: it passes no pointer.
        unsafe {
            libc::syscall(libc::SYS_fchmod, if MODES_ARE_FIXED.get() { -1 } else { descriptor }, mode) as i32
        }
    }

    /// As on FAT, and many mounts of network shares and buckets.
    #[test]
    fn a_file_is_replaced_where_permissions_cannot_be_set() {
        let folder = tempfile::tempdir().unwrap();
        MODES_ARE_FIXED.set(true);
        let saved =
            [1u8, 2].map(|value| save_npy(folder.path().join("x"), &Tensor::full(&[], value)).is_ok());
        MODES_ARE_FIXED.set(false);
        assert_eq!(saved, [true; 2]);
    }

    #[test]
    fn the_whole_draft_is_synced_before_the_rename_and_the_folder_after() {
        let folder = tempfile::tempdir().unwrap();
        let (path, (seen, events)) = (folder.path().join("x"), std::sync::mpsc::channel());
        let target = path.clone();
        WATCHER.set(Some(Box::new(move |file| {
            seen.send((file.is_dir(), read_npy(file).is_ok(), target.exists())).unwrap();
            0
        })));
        save_npy(&path, &Tensor::full(&[], 7u8)).unwrap();
        assert_eq!(Vec::from_iter(events.try_iter()), [(false, true, false), (true, false, true)]);
    }

    #[test]
    fn a_save_that_overtakes_another_leaves_its_draft_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("x");
        let mut overtaker = Some(path.clone());
        WATCHER.set(Some(Box::new(move |_| {
            let Some(path) = overtaker.take() else { return 0 };
            let saved = std::thread::spawn(|| save_npy(path, &Tensor::full(&[], 1u8))).join();
            if matches!(saved, Ok(Ok(()))) { 0 } else { libc::EIO }
        })));
        save_npy(&path, &Tensor::full(&[], 2u8)).unwrap();
        assert_eq!((values(read_npy(&path)), names_in(folder.path()).len()), (vec![2.0], 1));
    }

    #[test]
    fn a_failed_sync_fails_the_save_unless_the_file_system_has_none() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("x");
        let save = |value: u8, of_file, of_folder| {
            WATCHER.set(Some(Box::new(move |file| if file.is_dir() { of_folder } else { of_file })));
            (save_npy(&path, &Tensor::full(&[], value)).is_ok(), values(read_npy(&path))[0])
        };
        assert_eq!(save(1, libc::EINVAL, libc::ENOTSUP), (true, 1.0));
        assert_eq!(save(2, libc::EIO, 0), (false, 1.0));
        assert_eq!(save(3, 0, libc::EIO), (false, 3.0));
        assert_eq!(names_in(folder.path()), ["x"]);
    }
}
