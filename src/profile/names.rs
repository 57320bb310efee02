//! From return addresses to the calls that a programmer wrote.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolized, Symbolizer};

use crate::heap::sampler::Book;

pub type Call = Rc<Line>;

#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Line {
    /// Demangled. Without a symbol, it is the library's name in brackets.
    pub function: String,
    /// Of the source or, without debug information, of the code.
    pub file: String,
    /// Zero if it is unknown.
    pub number: u32,
}

impl Line {
    /// Whether it only passes a request on. Such calls end every stack, and would hide who made the request.
    fn is_plumbing(&self) -> bool {
        const FUNCTIONS: [&str; 7] =
            ["tensorheap::heap::", "__rust", "__rdl_", "alloc::", "core::", "std::sys::", "operator new"];
        const FILES: [&str; 5] = [
            "libtensorheap_malloc.so",
            "src/heap/native/",
            "src/heap/allocator.rs",
            "src/heap/system.rs",
            "/rustc/",
        ];
        let function = self.function.trim_start_matches('<');
        FUNCTIONS.iter().any(|start| function.starts_with(start))
            || function.contains(" as alloc::")
            || FILES.iter().any(|part| self.file.contains(part))
    }
}

pub struct Names<'a> {
    book: &'a Book,
    symbolizer: Symbolizer,
    known: HashMap<u32, Vec<Call>>,
}

impl<'a> Names<'a> {
    pub fn new(book: &'a Book) -> Self {
        Self {
            book,
            symbolizer: Symbolizer::builder().enable_auto_reload(false).build(),
            known: HashMap::new(),
        }
    }

    /// The innermost first, and never none.
    pub fn of_stack(&mut self, frames: &[u32]) -> Vec<Call> {
        let mut calls = Vec::new();
        for &frame in frames {
            let look_up = || self.book.locate(frame).map(|(path, at)| calls_at(&self.symbolizer, path, at));
            calls.extend_from_slice(self.known.entry(frame).or_insert_with(|| look_up().unwrap_or_default()));
        }
        match calls.iter().position(|call| !call.is_plumbing()) {
            Some(first) => calls.split_off(first),
            None => vec![Rc::new(Line { function: "[unknown]".into(), file: String::new(), number: 0 })],
        }
    }
}

/// There are several where functions were inlined.
fn calls_at(symbolizer: &Symbolizer, path: &[u8], address: usize) -> Vec<Call> {
    let path = Path::new(OsStr::from_bytes(path));
    let call = |function: &str, code: Option<&CodeInfo<'_>>| {
        let file = code.map_or(path.into(), CodeInfo::to_path).display().to_string();
        Rc::new(Line {
            function: function.into(),
            file,
            number: code.and_then(|code| code.line).unwrap_or(0),
        })
    };
    let found = symbolizer.symbolize_single(&Source::Elf(Elf::new(path)), Input::VirtOffset(address as u64));
    match found {
        Ok(Symbolized::Sym(symbol)) if !path.as_os_str().as_bytes().ends_with(b"libtensorheap_malloc.so") => {
            let inlined =
                symbol.inlined.iter().rev().map(|inner| call(&inner.name, inner.code_info.as_ref()));
            inlined.chain([call(&symbol.name, symbol.code_info.as_deref())]).collect()
        }
        _ => vec![call(&format!("[{}]", path.file_name().unwrap_or_default().display()), None)],
    }
}
