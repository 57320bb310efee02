//! Replacing a file whole or not at all, through a draft beside it.
//!
//! A draft is locked while it is written. One that is not locked was left by a process that died, and a later
//! save removes it.

use crate::Result;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::{self, DirEntry, File, Metadata, TryLockError};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

const PREFIX: &str = ".tensorheap-";
const SUFFIX: &str = ".tmp";
/// How long another file's draft must have lain untouched. Its lock is not proof enough: on some network file
/// systems, machines that save into one folder do not see each other's locks.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);
/// A folder with more entries is searched for drafts once by each thread, or filling it would be quadratic.
const CROWDED: usize = 1000;

/// Puts what `write` writes in the place of `path`, and returns once that is on the disk.
pub(super) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let write_to = |file: &File| -> Result<()> {
        let mut out = BufWriter::new(file);
        write(&mut out)?;
        Ok(out.flush()?)
    };
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        old => Some(old?),
    };
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // A pipe or a device must not be renamed over.
        return write_to(&File::create(path)?);
    }
    let mut target = if old.is_some() { fs::canonicalize(path) } else { std::path::absolute(path) }?;
    // Links may lead to a file that is not there yet. A ring of them has failed above.
    while let Ok(next) = target.read_link() {
        target = target.with_file_name(next);
    }
    let folder = target.parent().unwrap_or(&target);
    // A hash, because the name itself may be as long as a name can be.
    let prefix =
        format!("{PREFIX}{:016x}-", BuildHasherDefault::<DefaultHasher>::new().hash_one(target.file_name()));
    remove_abandoned(folder, &prefix);

    let draft = tempfile::Builder::new().prefix(&prefix).suffix(SUFFIX).make_in(folder, create_locked)?;
    if let Some(old) = old {
        inherit_access(draft.as_file(), &old)?;
    }
    write_to(draft.as_file())?;
    sync(draft.as_file())?;
    draft.persist(&target).map_err(io::Error::from)?;
    match File::open(folder) {
        // So it is for every folder on Windows, and elsewhere for one that may only be written.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        folder => Ok(sync(&folder?)?),
    }
}

/// It has the permissions of any new file, where a temporary one would be private.
fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // Another save may be removing it. Do not wait for that one: a forked child can keep its lock for ever.
    // Where there are no locks, nothing is removed either.
    let is_lost = matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !fs::exists(path)?;
    // This error asks for a new name.
    if is_lost { Err(ErrorKind::AlreadyExists.into()) } else { Ok(file) }
}

fn inherit_access(draft: &File, old: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Only root may set the owner, and only a member the group.
        _ = fchown(draft, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(draft, None, Some(old.gid())));
    }
    // Some file systems give all files the same, and refuse to set even those.
    if draft.metadata()?.permissions() == old.permissions() {
        return Ok(());
    }
    draft.set_permissions(old.permissions())
}

/// Some file systems cannot sync, and say so. Saving there is still better than not saving.
fn sync(file: &File) -> io::Result<()> {
    match file.sync_all() {
        #[cfg(target_vendor = "apple")]
        Err(error) if error.raw_os_error() == Some(libc::ENOTSUP) => Ok(()),
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        synced => synced,
    }
}

/// Does what it can: a draft that cannot be removed is no reason to fail a save.
fn remove_abandoned(folder: &Path, own_prefix: &str) {
    thread_local! {
        static SEARCHED: RefCell<BTreeSet<PathBuf>> = const { RefCell::new(BTreeSet::new()) };
    }
    _ = SEARCHED.try_with(|searched| {
        if searched.borrow().contains(folder) {
            return;
        }
        let entries = folder.read_dir().into_iter().flatten().map_while(io::Result::ok);
        if entries.inspect(|entry| _ = remove_if_abandoned(entry, own_prefix)).count() > CROWDED {
            searched.borrow_mut().insert(folder.to_owned());
        }
    });
}

fn remove_if_abandoned(entry: &DirEntry, own_prefix: &str) -> io::Result<()> {
    let name = entry.file_name().into_string().unwrap_or_default();
    if !name.starts_with(PREFIX) || !name.ends_with(SUFFIX) || !entry.file_type()?.is_file() {
        return Ok(());
    }
    let age = entry.metadata()?.modified()?.elapsed().unwrap_or_default();
    if name.starts_with(own_prefix) || age > ABANDONED_AFTER {
        let draft = File::open(entry.path())?;
        draft.try_lock_shared()?;
        fs::remove_file(entry.path())?;
    }
    Ok(())
}
