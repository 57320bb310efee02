//! The program and its libraries, as a profiler must see them: without the loader's locks, since whoever holds one
//! may be waiting for a lock that our caller holds.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use super::SavedErrno;
use super::tools::weak_address;
use crate::os::{Addr, Extent};

/// What `_dl_find_object` fills in, on the processors where we call it.
#[repr(C)]
struct Found {
    flags: u64,
    extent: [Addr; 2],
    /// The start of a `link_map`.
    link: *const Link,
    unwind_index: Addr,
    reserved: [u64; 7],
}

#[repr(C)]
struct Link {
    bias: usize,
    name: *const c_char,
}

type Find = unsafe extern "C" fn(Addr, *mut Found) -> c_int;

/// A loaded ELF file.
#[derive(Clone, Copy)]
pub(crate) struct Object<'a> {
    pub extent: Extent,
    /// What the loader added to the addresses in the file.
    pub bias: usize,
    /// Its `.eh_frame_hdr`, or zero.
    pub unwind_index: Addr,
    /// Empty for the program.
    pub name: &'a [u8],
}

/// glibc has it since 2.35.
fn finder() -> Option<Find> {
    let address = Addr(weak_address!("_dl_find_object")?);
    // SAFETY: it is null, or a function of this type.
    unsafe { std::mem::transmute(address.as_ptr::<()>()) }
}

pub(crate) fn can_be_found() -> bool {
    finder().is_some()
}

impl Object<'_> {
    /// # Safety
    ///
    /// Whatever is at `code` stays loaded while the result is used.
    pub unsafe fn at(code: Addr) -> Option<Self> {
        let mut found = MaybeUninit::<Found>::zeroed();
        // SAFETY: any address may be asked about. Success gives a link and a name, which last as long as the object.
        unsafe {
            let Found { extent: [start, end], link, unwind_index, .. } =
                (finder()?(code, found.as_mut_ptr()) == 0).then(|| found.assume_init())?;
            let name = CStr::from_ptr((*link).name).to_bytes();
            Some(Self { extent: Extent::between(start, end), bias: (*link).bias, unwind_index, name })
        }
    }

    /// Writes a path of its file that holds in any folder, and returns the length. None if there is no room.
    pub fn write_path(&self, path: &mut [u8]) -> Option<usize> {
        let _errno = SavedErrno::new();
        let (start, room) = (path.as_mut_ptr(), path.len());
        // SAFETY: each call writes no more than there is room for.
        let folder = usize::try_from(unsafe {
            match self.name {
                [] => libc::readlink(c"/proc/self/exe".as_ptr(), start.cast(), room),
                [b'/', ..] => 0,
                _ => libc::syscall(libc::SYS_getcwd, start, room) as isize,
            }
        })
        .ok()?;
        if let ([.., end], [_, ..]) = (&mut path[..folder], self.name) {
            // In place of the zero that ends it.
            *end = b'/';
        }
        path.get_mut(folder..folder + self.name.len())?.copy_from_slice(self.name);
        Some(folder + self.name.len())
    }
}
