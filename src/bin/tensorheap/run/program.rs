//! Whether the loader would put the heap into a program.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::endian::AnyEndian;

/// What the kernel reads of a script, and a bound on scripts that name scripts.
const FIRST_LINE: u64 = 256;
const MOST_INTERPRETERS: usize = 8;

/// Whose `malloc` a program should get.
#[derive(PartialEq)]
pub enum Malloc {
    Ours,
    /// It links a sanitizer's library, which ours would blind or abort.
    Sanitizers,
}

/// A program that cannot be found or read passes: starting it will tell.
pub fn check(name: &OsStr) -> Result<Malloc, String> {
    let programs = std::iter::successors(which::which(name).ok(), |script| interpreter_of(script));
    let Some(program) = programs.take(MOST_INTERPRETERS).last() else { return Ok(Malloc::Ours) };
    match obstacle(&program) {
        Some(what) => Err(format!("{} {what}, so it cannot use the heap", program.display())),
        None if links_sanitizer(&program) == Some(true) => Ok(Malloc::Sanitizers),
        None => Ok(Malloc::Ours),
    }
}

fn open(path: &Path) -> Option<ElfStream<AnyEndian, File>> {
    ElfStream::open_stream(File::open(path).ok()?).ok()
}

fn links_sanitizer(program: &Path) -> Option<bool> {
    const LIBRARIES: [&str; 5] = ["libasan.", "libhwasan.", "liblsan.", "libtsan.", "libclang_rt."];
    let mut program = open(program)?;
    let needed = program.dynamic().ok()??.iter().filter(|entry| entry.d_tag == elf::abi::DT_NEEDED);
    let needed: Vec<_> = needed.map(|entry| entry.d_val() as usize).collect();
    let (_, strings) = program.dynamic_symbol_table().ok()??;
    let mut names = needed.into_iter().filter_map(|offset| strings.get(offset).ok());
    Some(names.any(|name| LIBRARIES.iter().any(|library| name.starts_with(library))))
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(FIRST_LINE).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words =
        line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).map(OsStr::from_bytes);
    let first = Path::new(words.next()?);
    let named = words.next().filter(|_| first.ends_with("env")).and_then(|name| which::which(name).ok());
    Some(named.unwrap_or_else(|| first.into()))
}

fn obstacle(program: &Path) -> Option<&'static str> {
    if program.metadata().ok()?.mode() & (libc::S_ISUID | libc::S_ISGID) != 0 {
        return Some("is setuid or setgid");
    }
    let path = CString::new(program.as_os_str().as_bytes()).ok()?;
    // SAFETY: both names end in a zero, and nothing is written.
    let gains_rights = unsafe {
        libc::getuid() != 0
            && libc::getxattr(path.as_ptr(), c"security.capability".as_ptr(), std::ptr::null_mut(), 0) > 0
    };
    let (theirs, ours) = (open(program)?, open(Path::new("/proc/self/exe")));
    if gains_rights {
        Some("has file capabilities")
    } else if !theirs.segments().iter().any(|segment| segment.p_type == elf::abi::PT_INTERP) {
        Some("is statically linked")
    } else {
        let kind = |file: &ElfStream<_, _>| (file.ehdr.class, file.ehdr.e_machine);
        ours.is_some_and(|ours| kind(&ours) != kind(&theirs)).then_some("is built for another processor")
    }
}
