//! The safetensors, `.npy` and `.npz` readers: any input is an error, or tensors that the file really holds.
#![no_main]

use arbitrary::Arbitrary;
use std::io::Write;
use tensorheap::tensor::AnyTensor;
use tensorheap::tensor::files::{Safetensors, read_npy};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

/// In safetensors, in `.npy` where it has one of that size, and in bits.
const DTYPES: [(&str, &str, usize); 10] = [
    ("BOOL", "|b1", 8),
    ("F8_E4M3", "uint8", 8),
    ("I16", ">i2", 16),
    ("F16", "<e", 16),
    ("F32", ">f4", 32),
    ("I64", "=i8", 64),
    ("F64", "<f8", 64),
    ("C64", ">c8", 64),
    ("F4", "", 4),
    ("F6_E2M3", "", 6),
];

/// Random bytes seldom get past a header, so the input describes valid files, and damage to do to them.
#[derive(Arbitrary, Debug)]
struct Input {
    dtype: u8,
    fortran_order: bool,
    compressed: bool,
    padding: u8,
    shape: Vec<u8>,
    /// Where in the header to remove how many bytes, and what to put there.
    header_edits: Vec<(u8, u8, Vec<u8>)>,
    overwrites: Vec<(u16, u8)>,
    cut: Option<u16>,
    data: Vec<u8>,
}

impl Input {
    fn file(&self, header: String, data: &[u8], prefix: impl Fn(usize) -> Vec<u8>) -> Vec<u8> {
        let mut header = (header + &" ".repeat(usize::from(self.padding % 8))).into_bytes();
        for (at, removed, added) in self.header_edits.iter().take(4) {
            let at = usize::from(*at) % (header.len() + 1);
            header.splice(at..header.len().min(at + usize::from(removed % 8)), added.iter().copied());
        }
        [&prefix(header.len()), &header, data].concat()
    }

    fn archive(&self, member: &[u8]) -> Vec<u8> {
        let method = if self.compressed { CompressionMethod::Deflated } else { CompressionMethod::Stored };
        let mut archive = ZipWriter::new(std::io::Cursor::new(Vec::new()));
        archive.start_file("x.npy", SimpleFileOptions::default().compression_method(method)).unwrap();
        archive.write_all(member).unwrap();
        archive.finish().unwrap().into_inner()
    }

    fn damage(&self, mut file: Vec<u8>) -> Vec<u8> {
        for &(at, byte) in &self.overwrites {
            let at = usize::from(at) % file.len();
            file[at] = byte;
        }
        file.truncate(self.cut.map_or(usize::MAX, usize::from));
        file
    }
}

/// Reads every element, and returns the values' bits.
fn inspect(tensor: &AnyTensor, most_bytes: usize) -> Vec<u64> {
    let info = tensor.memory_info();
    assert!(info.logical_bytes <= most_bytes && info.alignment_bytes >= info.element_bytes);
    if let Ok(bools) = tensor.downcast_ref::<bool>() {
        let bools = bools.as_slice().unwrap();
        // SAFETY: a bool is one initialised byte.
        let bytes = unsafe { std::slice::from_raw_parts(bools.as_ptr().cast::<u8>(), bools.len()) };
        assert!(bytes.iter().all(|&byte| byte <= 1));
    }
    let values = tensor.to_contiguous().unwrap().cast::<f64>();
    values.map_or(Vec::new(), |values| values.iter().map(f64::to_bits).collect())
}

/// The first tensor's values, if it can be read. Every way of reading it must agree, and the safetensors crate.
fn read(file: &[u8]) -> Option<Vec<u64>> {
    let most_bytes = file.len() * if file.starts_with(b"PK") { 1032 } else { 1 };
    let values = |tensor: tensorheap::Result<AnyTensor>| Some(inspect(&tensor.ok()?, most_bytes));
    let mut found = Vec::new();
    let opened = Safetensors::from_bytes(file.to_vec());
    let mut copy = tempfile::NamedTempFile::new().unwrap();
    copy.write_all(file).unwrap();
    if let Ok(opened) = &opened {
        // SAFETY: nothing else knows of this file.
        let others = [unsafe { Safetensors::map(&copy) }, Safetensors::open(&copy)].map(Result::unwrap);
        found.extend(opened.names().map(|name| values(opened.get(name))));
        for other in others {
            assert_eq!(found, Vec::from_iter(other.names().map(|name| values(other.get(name)))));
        }
    }
    if let Ok(theirs) = safetensors::SafeTensors::deserialize(file) {
        let ours = opened.unwrap();
        assert_eq!(ours.names().len(), theirs.len());
        assert!(theirs.iter().all(|(name, view)| ours.shape(name).unwrap() == view.shape()));
    }
    let first = found.into_iter().next().flatten();
    assert_eq!(values(read_npy(&copy)), first.clone().filter(|_| file.starts_with(b"\x93NUMPY")));
    first
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    read(&input.data);

    let (dtype, descr, bits) = DTYPES[usize::from(input.dtype) % DTYPES.len()];
    let shape: Vec<_> = input.shape.iter().take(6).map(|len| usize::from(len % 4)).collect();
    let mut data = input.data.clone();
    let data_bits = shape.iter().product::<usize>() * bits;
    data.resize(data_bits / 8, 1);

    let lens: String = shape.iter().map(|len| format!("{len},")).collect();
    let order = if input.fortran_order { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({lens})}}");
    let npy =
        input.file(header, &data, |len| [&b"\x93NUMPY\x01\x00"[..], &(len as u16).to_le_bytes()].concat());
    let header =
        format!(r#"{{"x":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":[0,{}]}}}}"#, data.len());
    let safetensors = input.file(header, &data, |len| (len as u64).to_le_bytes().to_vec());

    let [npz, npy, safetensors] =
        [input.archive(&npy), npy, safetensors].map(|file| read(&input.damage(file)));
    if input.header_edits.is_empty() && input.overwrites.is_empty() && input.cut.is_none() {
        assert_eq!((npy.is_some(), safetensors.is_some()), (!descr.is_empty(), data_bits.is_multiple_of(8)));
        assert_eq!(npz, npy);
    }
});
