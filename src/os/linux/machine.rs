//! How much memory there is, and whether it comes in huge pages.

use super::file::File;
use super::inspect::residency;
use crate::os::{Addr, Extent, FRAME, Machine};

const HUGE_PAGES: &[u8] = b"/sys/kernel/mm/transparent_hugepage/";

/// The sizes of huge page on either side of a frame, in KiB.
const SMALLER: [&str; 7] = ["16", "32", "64", "128", "256", "512", "1024"];
const LARGER: [&str; 8] = ["4096", "8192", "16384", "32768", "65536", "131072", "262144", "524288"];

pub(super) fn inspect() -> Machine {
    let info = system_info();
    let installed = info.totalram as usize * info.mem_unit as usize;
    let mut buffer = [0; 2048];
    let groups = File::open(&[b"/proc/self/cgroup"]).and_then(|file| file.read(&mut buffer));
    let limit = container_limit(b"/sys/fs/cgroup", groups.unwrap_or_default());
    // Nobody could audit huge pages otherwise.
    let can_look = residency(Extent::new(Addr::of(buffer.as_mut_ptr()), 1), &mut [0]).is_some();
    Machine {
        memory: installed.min(limit.unwrap_or(usize::MAX)),
        huge_frames: can_look && has_huge_frames(HUGE_PAGES).unwrap_or(false),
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

/// Since Linux 6.8 each size has a switch of its own, which may defer to the common one.
fn has_huge_frames(folder: &[u8]) -> Option<bool> {
    let switch = |path: &[&[u8]]| {
        let mut buffer = [0; 64];
        let mode = File::open(path)?.read(&mut buffer)?.split(|byte| b"[]".contains(byte)).nth(1)?;
        (mode != b"inherit").then_some(mode != b"never")
    };
    let common = switch(&[folder, b"enabled"])?;
    let is_on = |kibibytes: &str| {
        let path = [folder, b"hugepages-", kibibytes.as_bytes(), b"kB/enabled"];
        File::open(&path).map(|_| switch(&path).unwrap_or(common))
    };
    if File::open(&[folder, b"hpage_pmd_size"])?.number()? == FRAME {
        return Some(
            is_on("2048").unwrap_or(common) || SMALLER.into_iter().any(|size| is_on(size) == Some(true)),
        );
    }
    // The same advice would bring those of 32 or 512 MiB.
    Some(is_on("2048")? && LARGER.into_iter().all(|size| is_on(size) != Some(true)))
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
    use super::{container_limit, has_huge_frames};
    use std::os::unix::ffi::OsStrExt;

    fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = mount.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        mount
    }

    fn limit(files: &[(&str, &str)], groups: &str) -> Option<usize> {
        container_limit(folder(files).path().as_os_str().as_bytes(), groups.as_bytes())
    }

    #[test]
    fn each_size_of_huge_page_has_its_own_switch() {
        let (on, off, inherit) =
            ("always [madvise] never\n", "always madvise [never]\n", "always [inherit] never\n");
        let [small, frame, giant] = [64, 2048, 524288].map(|size| format!("hugepages-{size}kB/enabled"));
        for (common, largest, switches, expected) in [
            (on, "2097152", vec![], true),
            (off, "2097152", vec![], false),
            (on, "2097152", vec![(&*frame, inherit)], true),
            (on, "2097152", vec![(&*frame, off), (&small, off)], false),
            (off, "2097152", vec![(&*frame, on)], true),
            (off, "2097152", vec![(&*frame, inherit), (&small, on)], true),
            (on, "536870912", vec![], false),
            (off, "536870912", vec![(&*frame, on), (&giant, inherit)], true),
            (on, "536870912", vec![(&*frame, on), (&giant, inherit)], false),
        ] {
            let folder =
                folder(&[&switches[..], &[("enabled", common), ("hpage_pmd_size", largest)]].concat());
            let found = has_huge_frames(folder.path().join("").as_os_str().as_bytes());
            assert_eq!(found.unwrap_or(false), expected, "{common} {largest} {switches:?}");
        }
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
