//! Reading the kernel's small text files without allocating.
//!
//! libc's functions for that would let a thread be cancelled inside the heap, and may be another library's that allocate.

/// Longer paths are treated as missing files.
const MAX_PATH: usize = 1024;

pub(super) struct File(libc::c_long);

impl File {
    /// Opens the path that `parts` spell when joined.
    pub fn open(parts: &[&[u8]]) -> Option<Self> {
        let mut path = super::thread::may_open_files().then_some([0u8; MAX_PATH + 1])?;
        let mut rest = &mut path[..MAX_PATH];
        for part in parts {
            rest.split_off_mut(..part.len())?.copy_from_slice(part);
        }
        // SAFETY: the path's last byte is still zero.
        let descriptor = unsafe {
            libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC)
        };
        (descriptor >= 0).then(|| Self(descriptor))
    }

    /// The next bytes; none at the end.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // SAFETY: the buffer is writable for its length.
        let len = unsafe { libc::syscall(libc::SYS_read, self.0, buffer.as_mut_ptr(), buffer.len()) };
        buffer.get(..usize::try_from(len).ok()?)
    }

    pub fn read_at<'a>(&self, offset: usize, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // SAFETY: it passes no pointer.
        (unsafe { libc::syscall(libc::SYS_lseek, self.0, offset, libc::SEEK_SET) } >= 0)
            .then(|| self.read(buffer))?
    }

    /// The number that is the file's whole content.
    pub fn number(&self) -> Option<usize> {
        str::from_utf8(self.read(&mut [0; 32])?).ok()?.trim().parse().ok()
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}
