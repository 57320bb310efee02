//! How much memory there is, and whether it comes in huge pages.

use super::file::File;
use crate::os::{FRAME, Machine};

const HUGE_PAGES: &[u8] = b"/sys/kernel/mm/transparent_hugepage/";

pub(super) fn inspect() -> Machine {
    let info = system_info();
    let installed = info.totalram as usize * info.mem_unit as usize;
    let mut buffer = [0; 2048];
    let groups = File::open(&[b"/proc/self/cgroup"]).and_then(|file| file.read(&mut buffer));
    let limit = container_limit(b"/sys/fs/cgroup", groups.unwrap_or_default());
    Machine {
        memory: installed.min(limit.unwrap_or(usize::MAX)),
        huge_frames: has_huge_frames().unwrap_or(false),
    }
}

pub(super) fn memory_and_swap() -> usize {
    let info = system_info();
    (info.totalram + info.totalswap) as usize * info.mem_unit as usize
}

fn system_info() -> libc::sysinfo {
    // SAFETY: the struct is plain integers, and writable.
    unsafe {
        let mut info = std::mem::zeroed();
        libc::sysinfo(&mut info);
        info
    }
}

fn has_huge_frames() -> Option<bool> {
    let mut buffer = [0; 64];
    let modes = File::open(&[HUGE_PAGES, b"enabled"])?.read(&mut buffer)?;
    let size = File::open(&[HUGE_PAGES, b"hpage_pmd_size"])?.number()?;
    Some(size == FRAME && !modes.trim_ascii().ends_with(b"[never]"))
}

/// The lowest memory limit of the control groups in `groups` and their ancestors, version 1 or 2.
///
/// Inside a container the group's own path may not exist; its limit is then at the root.
fn container_limit(mount: &[u8], groups: &[u8]) -> Option<usize> {
    let group_limit = |line: &[u8]| {
        let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
        let (controllers, group) = (fields.next()?, fields.next()?);
        let (folder, files): (&[u8], &[&[u8]]) = match controllers {
            b"" => (b"", &[b"/memory.max", b"/memory.high"]),
            b"memory" => (b"/memory", &[b"/memory.limit_in_bytes"]),
            _ => return None,
        };
        let ancestors = (0..=group.len()).filter(|&end| group.get(end).is_none_or(|&byte| byte == b'/'));
        let limits =
            |end| files.iter().filter_map(move |file| File::open(&[mount, folder, &group[..end], file]));
        ancestors.flat_map(limits).filter_map(|file| file.number()).min()
    };
    groups.split(|&byte| byte == b'\n').filter_map(group_limit).min()
}

#[cfg(test)]
mod tests {
    use super::container_limit;
    use std::os::unix::ffi::OsStrExt;

    fn limit(files: &[(&str, &str)], groups: &str) -> Option<usize> {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = mount.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        container_limit(mount.path().as_os_str().as_bytes(), groups.as_bytes())
    }

    #[test]
    fn an_ancestor_with_a_lower_limit_decides() {
        let files = [("a/memory.max", "1000\n"), ("a/b/memory.max", "max\n"), ("a/b/memory.high", "2000\n")];
        assert_eq!(limit(&files, "0::/a/b\n"), Some(1000));
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_root() {
        let files = [("memory/memory.limit_in_bytes", "4096\n")];
        assert_eq!(limit(&files, "5:cpu:/x\n4:memory:/docker/abc\n0::/\n"), Some(4096));
    }

    #[test]
    fn no_limit_is_none() {
        assert_eq!(limit(&[("memory.max", "max\n")], "0::/\n"), None);
    }
}
