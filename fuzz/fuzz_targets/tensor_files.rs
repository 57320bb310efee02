//! The safetensors and `.npy` readers: any input is an error, or tensors that the file really holds.
#![no_main]

use arbitrary::Arbitrary;
use tensorheap::tensor::files::{Safetensors, npy_from_bytes};
use tensorheap::tensor::{AnyTensor, DefaultMemory};

const DTYPES: [(&str, &str, usize); 8] = [
    ("BOOL", "|b1", 1),
    ("U8", "|u1", 1),
    ("I16", ">i2", 2),
    ("F16", "<f2", 2),
    ("F32", ">f4", 4),
    ("I64", "=i8", 8),
    ("F64", "<f8", 8),
    ("C64", "<c8", 8),
];

/// Random bytes seldom get past a header, so the input describes valid files, and damage to do to them.
#[derive(Arbitrary, Debug)]
struct Input {
    dtype: u8,
    fortran_order: bool,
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
        let mut file = [&prefix(header.len()), &header, data].concat();
        for &(at, byte) in &self.overwrites {
            let at = usize::from(at) % file.len();
            file[at] = byte;
        }
        file.truncate(self.cut.map_or(usize::MAX, usize::from));
        file
    }
}

/// Reads every element, and returns the values' bits.
fn inspect(tensor: &AnyTensor, file: &[u8]) -> Vec<u64> {
    let info = tensor.memory_info();
    assert!(info.logical_bytes <= file.len() && info.alignment_bytes >= info.element_bytes);
    let values = tensor.optimize().cast::<f64>().unwrap();
    if let Ok(bools) = tensor.downcast_ref::<bool>() {
        let bools = bools.as_slice().unwrap();
        // SAFETY: a bool is one initialised byte.
        let bytes = unsafe { std::slice::from_raw_parts(bools.as_ptr().cast::<u8>(), bools.len()) };
        assert!(bytes.iter().all(|&byte| byte <= 1));
    }
    values.iter().map(f64::to_bits).collect()
}

/// Returns whether each reader found a tensor.
fn read(file: &[u8]) -> (bool, bool) {
    let npy = npy_from_bytes(file).map(|tensor| inspect(&tensor, file)).is_ok();
    let Ok(opened) = Safetensors::from_bytes(file.to_vec()) else { return (npy, false) };
    let mut found = false;
    for name in opened.names() {
        let lent = opened.get(name).ok().map(|tensor| inspect(&tensor, file));
        let copied = opened.get_in(name, DefaultMemory::default()).ok().map(|tensor| inspect(&tensor, file));
        assert_eq!(lent, copied);
        found |= lent.is_some();
    }
    (npy, found)
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    read(&input.data);

    let (dtype, descr, size) = DTYPES[usize::from(input.dtype) % DTYPES.len()];
    let shape: Vec<_> = input.shape.iter().take(6).map(|len| usize::from(len % 4)).collect();
    let mut data = input.data.clone();
    data.resize(shape.iter().product::<usize>() * size, 1);

    let lens: String = shape.iter().map(|len| format!("{len},")).collect();
    let order = if input.fortran_order { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({lens})}}");
    let npy =
        input.file(header, &data, |len| [&b"\x93NUMPY\x01\x00"[..], &(len as u16).to_le_bytes()].concat());
    let header =
        format!(r#"{{"x":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":[0,{}]}}}}"#, data.len());
    let safetensors = input.file(header, &data, |len| (len as u64).to_le_bytes().to_vec());

    let found = (read(&npy).0, read(&safetensors).1);
    if input.header_edits.is_empty() && input.overwrites.is_empty() && input.cut.is_none() {
        let valid = dtype != "C64" && (dtype != "BOOL" || data.iter().all(|&byte| byte <= 1));
        assert_eq!(found, (valid, valid));
    }
});
