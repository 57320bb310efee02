//! Where `libtensorheap_malloc.so` is.

use std::env;
use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

const NAME: &str = "libtensorheap_malloc.so";
const CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libtensorheap_malloc.so"));

/// Whether it is this process's `malloc` already, and so will be the command's. Any other but glibc's is an error.
pub fn is_preloaded() -> Result<bool, String> {
    let object_with = |symbol: &CStr| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: any address may be asked about, and success fills `info` with a name that lives as long as we do.
        unsafe {
            let is_found =
                libc::dladdr(libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()), info.as_mut_ptr()) != 0;
            is_found.then(|| CStr::from_ptr(info.assume_init().dli_fname))
        }
    };
    match object_with(c"malloc") {
        found if found == object_with(c"gnu_get_libc_version") => Ok(false),
        found if found == object_with(c"tensorheap_is_active") => Ok(true),
        found => Err(format!(
            "another allocator is already preloaded: take {} out of LD_PRELOAD",
            found.unwrap_or_default().to_string_lossy()
        )),
    }
}

/// The one that was installed with this command or, failing that, a copy of the one that it carries.
pub fn find() -> Result<PathBuf, String> {
    let installed =
        env::current_exe().ok().and_then(|command| Some(command.parent()?.parent()?.join("lib").join(NAME)));
    if let Some(installed) = installed.filter(|path| can_be_preloaded(path) && is_ours(path)) {
        return Ok(installed);
    }
    // SAFETY: no preconditions.
    let user = unsafe { libc::geteuid() };
    let cache =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let scratch = [env::temp_dir(), "/tmp".into()].map(|folder| folder.join(format!("tensorheap-{user}")));
    let mut reasons = Vec::new();
    for folder in cache.map(|cache| cache.join("tensorheap")).into_iter().chain(scratch) {
        match unpack(&folder, user) {
            Ok(path) => return Ok(path),
            Err(error) => reasons.push(format!("{}: {error}", folder.display())),
        }
    }
    Err(format!("{NAME} is missing, and cannot be unpacked; set XDG_CACHE_HOME ({})", reasons.join("; ")))
}

/// The loader cuts `LD_PRELOAD` at spaces and colons, and expands dollar signs.
fn can_be_preloaded(path: &Path) -> bool {
    path.is_absolute() && !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}

fn is_ours(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| bytes == CARRIED)
}

fn unpack(folder: &Path, user: u32) -> io::Result<PathBuf> {
    let refuse_unless =
        |holds: bool, reason: &str| if holds { Ok(()) } else { Err(io::Error::other(reason)) };
    refuse_unless(can_be_preloaded(folder), "LD_PRELOAD cannot name it")?;
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    let data = fs::symlink_metadata(folder)?;
    refuse_unless(data.uid() == user && data.mode() & 0o022 == 0, "others could change it")?;
    refuse_unless(allows_code(folder)?, "it is mounted noexec")?;

    let mut hasher = DefaultHasher::new();
    hasher.write(CARRIED);
    let path = folder.join(format!("{:016x}-{NAME}", hasher.finish()));
    if !is_ours(&path) {
        let mut draft =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempfile_in(folder)?;
        draft.write_all(CARRIED)?;
        draft.persist(&path)?;
    }
    Ok(path)
}

fn allows_code(folder: &Path) -> io::Result<bool> {
    let (path, mut mount) = (CString::new(folder.as_os_str().as_bytes())?, MaybeUninit::uninit());
    // SAFETY: the path ends in a zero, and success fills `mount`.
    Ok(unsafe {
        libc::statvfs(path.as_ptr(), mount.as_mut_ptr()) != 0
            || mount.assume_init().f_flag & libc::ST_NOEXEC == 0
    })
}
