//! Telling what a file is by its first bytes, to say so when it was given to the wrong reader.

use std::io::{self, Chain, Cursor, Read};

use crate::{Error, Result};

const HEAD_BYTES: u64 = 256;
pub(super) const GZIP: &[u8] = b"\x1f\x8b";

const SIGNATURES: [(&[u8], &str); 13] = [
    (GZIP, "a gzip file; a PyTorch snapshot is for `explain`, and a trace must be unpacked first"),
    (b"\x28\xb5\x2f\xfd", "a zstd file; unpack it first"),
    (b"\xfd7zXZ", "an xz file; unpack it first"),
    (b"BZh91AY", "a bzip2 file; unpack it first"),
    (b"PK\x03\x04", "a zip archive, such as a torch.save checkpoint or a workbook; save a sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"),
    (b"\x93NUMPY", "a numpy array"),
    (b"GGUF", "a GGUF model"),
    (b"\x89HDF", "an HDF5 file"),
    (b"PAR1", "a Parquet table; save it as CSV"),
    (b"\x89PNG", "a picture"),
    (b"<svg", "a picture"),
    (b"<!DOCTYPE", "a web page"),
];

/// A file's first bytes, and a reader of all of it.
pub(super) type Peeked<R> = Chain<Cursor<Vec<u8>>, R>;

pub(super) fn peek<R: Read>(mut reader: R) -> io::Result<Peeked<R>> {
    let mut head = Vec::new();
    reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(Cursor::new(head).chain(reader))
}

pub(super) fn head<R>(peeked: &Peeked<R>) -> &[u8] {
    peeked.get_ref().0.get_ref()
}

/// Whether it starts as a pickle of protocol 2 or later does.
pub(super) fn is_pickle(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

/// What a file is, if it is certainly no trace.
fn foreign(head: &[u8]) -> Option<&'static str> {
    let has = |word: &str| head.windows(word.len()).any(|window| window == word.as_bytes());
    match head {
        _ if is_pickle(head) => Some("a Python pickle; a PyTorch snapshot is for `explain`"),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some("a safetensors file; `estimate --model` takes its folder"),
        [b'{', ..] if has("\"traceEvents\"") || has("\"schemaVersion\"") => Some("a profiler's timeline"),
        [b'{', ..] if has("\"architectures\"") || has("\"model_type\"") => {
            Some("a model's configuration; `estimate --model` takes its folder")
        }
        _ => SIGNATURES.iter().find(|(start, _)| head.starts_with(start)).map(|&(_, kind)| kind),
    }
}

/// What a file is that is no pickle.
pub(super) fn describe(head: &[u8]) -> &'static str {
    foreign(head).unwrap_or(match head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii() {
        [] => "nothing: it is empty",
        [b'{' | b'[', ..] => "JSON; an uncompressed operator trace is for `estimate`",
        [b'(' | b'}' | b']', ..] => "a pickle older than protocol 2, or text",
        text if text.contains(&0) => "binary data",
        _ => "text; an uncompressed allocation trace is for `replay`",
    })
}

/// Runs a reader of text. If it refuses a file of another kind, the error names that kind.
pub(super) fn read_text<T>(reader: &mut dyn Read, read: fn(&mut dyn Read) -> Result<T>) -> Result<T> {
    let mut text = peek(reader)?;
    read(&mut text).map_err(|error| match (&error, foreign(head(&text))) {
        (Error::Format { .. }, Some(kind)) => Error::format(Some(1), format!("this is no trace, but {kind}")),
        _ => error,
    })
}
