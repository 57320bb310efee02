//! safetensors, read and mapped.

use super::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[test]
fn a_bad_safetensors_names_the_cause() {
    let overlapping = r#"{"x":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},"y":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}}"#;
    let cases = [
        (one_tensor("F32", "[2]", "[0,8]", &[0; 7]), "truncated: it has 7 bytes of data, not 8"),
        (one_tensor("F32", "[2]", "[0,8]", &[0; 9]), "longer than its header says"),
        (one_tensor("F32", "[3]", "[0,8]", &[0; 8]), "shape [3] of F32 does not fill the bytes 0..8"),
        (one_tensor("F4", "[3]", "[0,1]", &[0]), "does not fill"),
        (one_tensor("U8", "[1]", "[1,2]", &[0; 2]), "it starts at 1, but the data before it ends at 0"),
        (one_tensor("F32", "[4294967296,4294967296]", "[0,0]", &[]), "overflow"),
        (one_tensor("U8", "[0,4294967296,4294967296]", "[0,0]", &[]), "overflows"),
        (one_tensor("F33", "[]", "[0,4]", &[0; 4]), r#"tensor "x": unknown variant `F33`"#),
        (safetensors(r#"{"__metadata__":{"a":"b","epoch":3}}"#, &[]), r#"the metadata "epoch" is 3, but"#),
        (
            safetensors(overlapping, &[0; 3]),
            r#"tensor "y": it starts at 1, but the data before it ends at 2"#,
        ),
        (safetensors(r#" {"__metadata__":null}"#, &[]), r#"nothing is named "x""#),
        (b"\xff\xff\xff\xff\0\0\0\0{}".to_vec(), "the limit is 100000000"),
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
fn a_tensor_does_not_keep_the_bytes_it_came_from_alive() {
    let content: Arc<[u8]> = one_tensor("U8", "[2]", "[0,2]", &[1, 2]).into();
    let tensor = Safetensors::from_bytes(content.clone()).unwrap().get("x");
    assert_eq!((Arc::strong_count(&content), values(tensor)), (1, vec![1.0, 2.0]));
}

#[test]
#[cfg(target_os = "linux")]
fn forked_children_read_a_file_while_their_parent_does() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let tensors = [("a", Tensor::full(&[64], 1u8)), ("b", Tensor::full(&[64], 2u8))];
    save_safetensors(&path, tensors, &[]).unwrap();
    let opened = Safetensors::open(&path).unwrap();
    let reads = |name, value| opened.get(name).is_ok_and(|tensor| values(Ok(tensor)) == [value; 64]);
    std::thread::scope(|scope| {
        let forking = scope.spawn(|| {
            for _ in 0..20 {
                assert_eq!(in_child(|| i32::from((0..100).all(|_| reads("a", 1.0)))), 1);
            }
        });
        while !forking.is_finished() {
            assert!(reads("b", 2.0));
        }
    });
}

#[test]
fn content_that_changes_after_opening_is_checked_again() {
    struct Fickle([Vec<u8>; 2], Arc<AtomicUsize>);
    impl AsRef<[u8]> for Fickle {
        fn as_ref(&self) -> &[u8] {
            &self.0[self.1.load(Relaxed)]
        }
    }
    let get = |later| {
        let (first, shown) = (one_tensor("BOOL", "[2]", "[0,2]", &[1, 0]), Arc::new(AtomicUsize::new(0)));
        let opened = Safetensors::from_bytes(Fickle([first, later], shown.clone())).unwrap();
        shown.store(1, Relaxed);
        opened.get("x")
    };
    assert_eq!(get(one_tensor("BOOL", "[2]", "[0,2]", &[9, 9])).unwrap().cast::<u8>().unwrap().sum(), 2);
    assert!(get(one_tensor("BOOL", "[2]", "[0,2]", &[1])).is_err() && get(Vec::new()).is_err());
}

#[test]
fn a_file_that_is_cut_after_opening_is_called_truncated() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, one_tensor("U8", "[2]", "[0,2]", &[1, 2])).unwrap();
    let opened = Safetensors::open(&path).unwrap();
    fs::write(&path, "").unwrap();
    assert!(message(opened.get("x")).ends_with(r#"tensor "x": the file was truncated after it was opened"#));
}
