//! safetensors and `.npy`. `.ci/checks/tensor-files` holds both against Python's.

use crate::{for_each_element, message, pattern};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tensorheap::tensor::files::{Safetensors, npy_from_bytes, read_npy, save_npy, save_safetensors};
use tensorheap::tensor::{AnyTensor, DType, Element, Tensor};

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn plain_npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    npy(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n"), data)
}

fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn one_tensor(dtype: &str, shape: &str, offsets: &str, data: &[u8]) -> Vec<u8> {
    safetensors(&format!(r#"{{"x":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}}}"#), data)
}

fn map(path: &std::path::Path) -> Safetensors {
    // SAFETY: each test has a folder of its own, and only ever replaces its files.
    unsafe { Safetensors::map(path) }.unwrap()
}

#[test]
fn every_dtype_and_layout_comes_back() {
    fn check<T: Element>() {
        let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let whole = Tensor::from_fn(&[3, 4, 5], pattern::<T>);
        let views =
            [whole.permute(&[2, 0, 1]), whole.slice(2, .., -2), whole.slice(1, ..0, 1), whole.select(0, 1)];
        let tensors = [&views.map(Result::unwrap)[..], &[Tensor::full(&[], pattern(1))]].concat();
        save_safetensors(&file, ["a", "b", "c", "d", "é\"\n"].iter().zip(&tensors), &[]).unwrap();
        for opened in [Safetensors::open(&file).unwrap(), map(&file)] {
            for (name, tensor) in ["a", "b", "c", "d", "é\"\n"].iter().zip(&tensors) {
                assert_eq!(opened.get(name).unwrap().downcast_ref::<T>().unwrap(), tensor);
            }
        }
        for tensor in &tensors {
            match save_npy(&file, tensor) {
                Err(error) => assert!(T::DTYPE == DType::BF16 && error.to_string().contains("has no bf16")),
                Ok(()) => assert_eq!(read_npy(&file).unwrap().downcast_ref::<T>().unwrap(), tensor),
            }
        }
    }
    for_each_element!(check);
}

#[test]
fn a_strided_tensor_larger_than_the_staging_buffer_is_saved_whole() {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let wide = Tensor::from_fn(&[2, 1, 999], |index| index as u64).broadcast(&[2, 600, 999]).unwrap();
    save_npy(&file, &wide).unwrap();
    assert!(read_npy(&file).unwrap().downcast::<u64>().unwrap() == wide.optimize());
}

#[test]
fn fortran_order_and_big_endian_give_the_right_values() {
    let file =
        npy(r#"{"shape":(2L,3L),"fortran_order":True,"descr":">i2"}"#, &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0]);
    let tensor = npy_from_bytes(&file).unwrap().downcast::<i16>().unwrap();
    assert_eq!((tensor.shape(), tensor.as_slice().unwrap()), (&[2, 3][..], &[1, 2, 3, 4, 5, 256][..]));
}

#[test]
fn a_bad_npy_names_the_cause() {
    let cases = [
        (plain_npy("'<f4'", "(2,)", &[0; 7]), "truncated: it has 7 bytes of data, not 8"),
        (plain_npy("'<f4'", "(2,)", &[0; 9]), "longer than its header says"),
        (plain_npy("'<f4'", "(1000000, 1000000)", &[]), "truncated"),
        (plain_npy("'<f4'", "(4294967296, 4294967296)", &[]), "overflows"),
        (plain_npy("'<f4'", "(-1,)", &[]), "in place of the length of an axis"),
        (plain_npy("'<c8'", "()", &[0; 8]), r#"dtype "<c8" is not supported"#),
        (plain_npy("'|O'", "()", &[]), r#"dtype "|O" is not supported"#),
        (plain_npy("[('a', '<f4')]", "()", &[]), "structured"),
        (plain_npy("'|b1'", "(2,)", &[1, 2]), "bool 1 is the byte 2"),
        (plain_npy("'|u1', 'shape': ()", "()", &[1]), r#""shape" twice"#),
        (npy("{'descr': '|u1', 'shape': ()}", &[1]), r#"lacks "fortran_order""#),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "claims 4294967295 bytes"),
        (b"\x93NUMPY\x04\x00\x00\x00".to_vec(), "version 4.0"),
        (b"PK\x03\x04........".to_vec(), ".npz"),
        (b"1.0,2.0,3.0".to_vec(), "not a .npy file"),
    ];
    for (file, cause) in cases {
        let error = message(npy_from_bytes(&file));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_bad_safetensors_names_the_cause() {
    let overlapping = r#"{"x":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},"y":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}}"#;
    let cases = [
        (one_tensor("F32", "[2]", "[0,8]", &[0; 7]), "truncated: it has 7 bytes of data, not 8"),
        (one_tensor("F32", "[2]", "[0,8]", &[0; 9]), "longer than its header says"),
        (one_tensor("F32", "[3]", "[0,8]", &[0; 8]), "invalid shape"),
        (one_tensor("F32", "[4294967296,4294967296]", "[0,0]", &[]), "overflow"),
        (one_tensor("U8", "[0,4294967296,4294967296]", "[0,0]", &[]), "overflows"),
        (one_tensor("F33", "[]", "[0,4]", &[0; 4]), "F33"),
        (one_tensor("F8_E4M3", "[1]", "[0,1]", &[0]), r#"tensor "x": dtype F8_E4M3 is not supported"#),
        (one_tensor("BOOL", "[2]", "[0,2]", &[0, 7]), r#"tensor "x": bool 1 is the byte 7"#),
        (safetensors(overlapping, &[0; 3]), "invalid offset for tensor `y`"),
        (safetensors("{}", &[]), r#"nothing is named "x""#),
        (vec![0xff; 16], "above the limit"),
        (b"version 1\noid sha256:0".to_vec(), "Git LFS pointer"),
    ];
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for (file, cause) in cases {
        fs::write(&path, &file).unwrap();
        for opened in [Safetensors::open(&path), Safetensors::from_bytes(file)] {
            let error = message(opened.and_then(|opened| opened.get("x")));
            assert!(error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated_by_its_name() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let check = |whole: Vec<u8>, read: &dyn Fn() -> String| {
        for len in 0..whole.len() {
            fs::write(&path, &whole[..len]).unwrap();
            assert!(read().starts_with(&format!("{}: the file is truncated", path.display())), "{}", read());
        }
    };
    check(plain_npy("'<u2'", "(2,)", &[0; 4]), &|| message(read_npy(&path)));
    check(one_tensor("U16", "[2]", "[0,4]", &[0; 4]), &|| message(Safetensors::open(&path)));
    assert!(message(read_npy(std::env::temp_dir())).ends_with("not a regular file"));
}

#[test]
fn opening_reads_the_header_only() {
    // Whatever is put in place of the data after opening is what is read.
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, one_tensor("BOOL", "[2]", "[0,2]", &[9, 9])).unwrap();
    let opened = Safetensors::open(&path).unwrap();
    fs::write(&path, one_tensor("BOOL", "[2]", "[0,2]", &[1, 0])).unwrap();
    assert_eq!(opened.get("x").unwrap().downcast::<bool>().unwrap().as_slice().unwrap(), [true, false]);
}

#[test]
fn mapped_tensors_are_not_copied_not_writable_and_outlive_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let tensors = [("odd", Tensor::full(&[3], 1u8).into()), ("wide", Tensor::full(&[16], 2.0f32).into())];
    save_safetensors(&path, tensors.iter().map(|(name, tensor): &(_, AnyTensor)| (name, tensor)), &[])
        .unwrap();
    let file = map(&path);
    let mut wide = file.get("wide").unwrap().downcast::<f32>().unwrap();
    assert!(wide.shares_storage_with(&file.get("wide").unwrap()) && !wide.can_optimize());
    drop(file);
    assert!(wide.fill(0.0).is_err());
    if cfg!(unix) {
        save_safetensors(&path, [("other", Tensor::<u8>::zeros(&[]))], &[]).unwrap();
    }
    assert_eq!(wide.sum(), 32.0);
    wide.unshare().unwrap().fill(0.0).unwrap();
}

#[test]
fn elements_that_the_file_misaligns_are_copied() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for header_len in 64..72 {
        let header = format!("{:header_len$}", r#"{"x":{"dtype":"F64","shape":[1],"data_offsets":[0,8]}}"#);
        fs::write(&path, safetensors(&header, &1.5f64.to_le_bytes())).unwrap();
        let tensor = map(&path).get("x").unwrap().downcast::<f64>().unwrap();
        assert_eq!((tensor.as_slice().unwrap(), tensor.is_unique()), (&[1.5][..], header_len != 64));
        assert!(tensor.optimize().memory_info().alignment_bytes >= 64);
    }
}

#[test]
fn a_refused_save_leaves_the_old_file_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let (path, tensor) = (folder.path().join("model"), Tensor::<u8>::zeros(&[1]));
    fs::write(&path, "old").unwrap();
    for names in [["x", "x"], ["x", "__metadata__"]] {
        assert!(
            message(save_safetensors(&path, names.map(|name| (name, &tensor)), &[])).contains("is taken")
        );
    }
    assert!(save_npy(folder.path().join("absent/x.npy"), &tensor).is_err());
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".to_vec(), 1));
}

#[cfg(unix)]
#[test]
fn saving_follows_a_link_and_keeps_the_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let (real, link) = (folder.path().join("real"), folder.path().join("link"));
    fs::write(&real, "old").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&real, &link).unwrap();
    save_npy(&link, &Tensor::<u8>::zeros(&[3])).unwrap();
    assert_eq!(
        (read_npy(&real).unwrap().len(), fs::metadata(&real).unwrap().permissions().mode() & 0o777),
        (3, 0o640)
    );
}

#[test]
fn content_that_changes_between_looks_is_checked_again() {
    struct Fickle(Vec<Vec<u8>>, AtomicUsize);
    impl AsRef<[u8]> for Fickle {
        fn as_ref(&self) -> &[u8] {
            &self.0[self.1.fetch_add(1, Relaxed).min(self.0.len() - 1)]
        }
    }
    let with = |data| one_tensor("BOOL", "[2]", "[0,2]", data);
    for later in [with(&[9, 9]), with(&[1]), Vec::new()] {
        let opened = Safetensors::from_bytes(Fickle(vec![with(&[1, 0]), later], AtomicUsize::new(0)));
        assert!(opened.unwrap().get("x").is_err());
    }
}

#[test]
fn a_file_that_is_cut_after_opening_is_called_truncated() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, one_tensor("U8", "[2]", "[0,2]", &[1, 2])).unwrap();
    let opened = Safetensors::open(&path).unwrap();
    fs::write(&path, "").unwrap();
    assert!(message(opened.get("x")).ends_with(r#"tensor "x": the file was truncated after it was opened"#));
}
