//! How much memory a replay may take here.

use std::fs;
use std::path::Path;

/// Memory that can still be had, and whose limit that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Room {
    pub bytes: u64,
    pub limit: &'static str,
}

/// The tightest of the machine's, the container's and the process's limits, where any is known.
pub fn room() -> Option<Room> {
    let root = Path::new("/");
    let limits = [
        (figure(&root.join("proc/meminfo"), "MemAvailable:").or_else(physical_bytes), "this machine has"),
        (container_bytes(root), "this container has"),
        (process_bytes(), "this process's limit (ulimit) leaves"),
    ];
    limits.into_iter().filter_map(|(bytes, limit)| Some(Room { bytes: bytes?, limit })).min()
}

/// The bytes after `key` in one of the kernel's tables of `key value [kB]` lines.
pub fn figure(table: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(table).ok()?;
    let mut words = text
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == key).then_some(words))?;
    let number: u64 = words.next()?.parse().ok()?;
    number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
}

/// The least room in this process's control group and those above it. Idle file cache counts as room.
fn container_bytes(root: &Path) -> Option<u64> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let room = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let [mount, limit, usage, cache] = match controllers {
            "" => ["sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"],
            _ if controllers.split(',').any(|name| name == "memory") => [
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_inactive_file",
            ],
            _ => return None,
        };
        let own_room = |group: &Path| {
            let folder = root.join(mount).join(group);
            let number = |file| fs::read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
            let cache = figure(&folder.join("memory.stat"), cache).unwrap_or(0);
            Some(number(limit)?.saturating_sub(number(usage).unwrap_or(0).saturating_sub(cache)))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(own_room).min()
    };
    groups.lines().filter_map(room).min()
}

#[cfg(unix)]
fn physical_bytes() -> Option<u64> {
    // SAFETY: `sysconf` only reads a setting.
    let setting = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    setting(libc::_SC_PHYS_PAGES)?.checked_mul(setting(libc::_SC_PAGESIZE)?)
}

#[cfg(unix)]
fn process_bytes() -> Option<u64> {
    let soft_limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is valid for the write.
        let known = unsafe { libc::getrlimit(resource, &mut limit) } == 0;
        #[allow(clippy::unnecessary_cast, reason = "the type differs between platforms")]
        (known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as u64)
    };
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().filter_map(soft_limit).min()
}

#[cfg(not(unix))]
fn physical_bytes() -> Option<u64> {
    None
}

#[cfg(not(unix))]
fn process_bytes() -> Option<u64> {
    None
}

/// Touches this much memory and gives it back.
///
/// A virtual machine may have handed its free pages to its host, and whichever allocator ran first
/// would pay many times over to get them back.
pub fn warm_up(bytes: u64) {
    #[cfg(target_os = "linux")]
    {
        const PAGE: usize = 4096;
        let Ok(len) = usize::try_from(bytes) else { return };
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new and ours alone, every write is inside it, and it ends here.
        unsafe {
            let start = libc::mmap(std::ptr::null_mut(), len, access, kind, -1, 0);
            if start != libc::MAP_FAILED {
                libc::madvise(start, len, libc::MADV_HUGEPAGE);
                (0..len).step_by(PAGE).for_each(|offset| start.cast::<u8>().add(offset).write_volatile(1));
                libc::munmap(start, len);
            }
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = bytes;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        container_bytes(root.path())
    }

    #[test]
    fn a_parent_group_limits_its_child_and_idle_cache_is_room() {
        let files = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "700\n"),
            ("sys/fs/cgroup/pod/memory.stat", "active_file 50\ninactive_file 200\n"),
        ];
        assert_eq!(room_with(&files), Some(500));
        assert_eq!(room_with(&files[..2]), None);
    }

    #[test]
    fn an_old_style_container_sees_its_group_at_the_root() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "96\n"),
        ];
        assert_eq!(room_with(&files), Some(4000));
    }
}
