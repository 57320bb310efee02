//! Every dtype, with an element type or without.

use super::*;
use crate::{for_each_element, pattern};
use tensorheap::half::bf16;
use tensorheap::tensor::{DType, Element};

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

fn tensor(dtype: &str, shape: &str, data: &[u8]) -> AnyTensor {
    let file = one_tensor(dtype, shape, &format!("[0,{}]", data.len()), data);
    Safetensors::from_bytes(file).unwrap().get("x").unwrap()
}

/// The dtype, the shape and the data that the safetensors crate finds after a save.
fn saved(tensor: &AnyTensor) -> (String, Vec<usize>, Vec<u8>) {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    save_safetensors(&path, [("x", tensor)], &[]).unwrap();
    let file = fs::read(&path).unwrap();
    let view = ::safetensors::SafeTensors::deserialize(&file).unwrap().tensor("x").unwrap();
    (view.dtype().to_string(), view.shape().to_vec(), view.data().to_vec())
}

#[test]
fn dtypes_without_an_element_are_listed_mapped_copied_and_saved_bit_for_bit() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let float8s = ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"].map(|dtype| (dtype, 8));
    for (dtype, bits) in float8s.into_iter().chain([("C64", 64), ("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)]) {
        // A row of the packed ones ends inside a byte.
        let data = Vec::from_iter((0..256 * 3 * bits / 8).map(|index| index as u8));
        let header =
            format!(r#"{{"x":{{"dtype":"{dtype}","shape":[256,3],"data_offsets":[0,{}]}}}}"#, data.len());
        fs::write(&path, safetensors(&format!("{header:120}"), &data)).unwrap();
        let file = map(&path);
        assert_eq!(file.dtype("x").unwrap().to_string(), dtype.to_lowercase());
        let (mapped, read) = (file.get("x").unwrap(), Safetensors::open(&path).unwrap().get("x").unwrap());
        assert!(
            !mapped.is_unique() && !mapped.can_optimize() && mapped.memory_info().logical_bytes == data.len()
        );
        for tensor in [mapped.to_contiguous().unwrap(), mapped, read] {
            assert_eq!(saved(&tensor), (dtype.to_owned(), vec![256, 3], data.clone()));
            assert!(tensor.downcast::<u8>().is_err());
        }
    }
}

#[test]
fn a_view_of_opaque_elements_is_copied_and_saved_unless_it_splits_bytes() {
    let complex = tensor("C64", "[2,2]", &[[1; 8], [2; 8], [3; 8], [4; 8]].concat()).transpose(0, 1).unwrap();
    let packed = tensor("F4", "[4,3]", &[1, 2, 3, 4, 5, 6]);
    let views = [
        (complex, [[1; 8], [3; 8], [2; 8], [4; 8]].concat()),
        (packed.slice(0, 2.., 1).unwrap(), vec![4, 5, 6]),
    ];
    for (view, data) in views {
        assert_eq!((&saved(&view).2, &saved(&view.optimize()).2), (&data, &data));
        assert!(message(view.cast::<f32>()).ends_with("can be copied and saved, but not cast"));
    }
    let folder = tempfile::tempdir().unwrap();
    for view in [packed.select(0, 0), packed.slice(0, 1..3, 1), packed.transpose(0, 1)].map(Result::unwrap) {
        assert!(message(view.to_contiguous()).ends_with("not a run of whole bytes"));
        assert!(save_safetensors(folder.path().join("x"), [("x", view)], &[]).is_err());
    }
    assert_eq!(names_in(folder.path()), [""; 0]);
}

/// `.ci/checks/tensor-files` holds all 256 values of each against ml_dtypes.
#[test]
fn eight_bit_floats_widen_exactly() {
    let (nan, infinity, two) = (f64::NAN, f64::INFINITY, |power| 2f64.powi(power));
    let expected = [
        ("F8_E4M3", [0.0, two(-9), 1.0, 384.0, nan, -0.0, -448.0]),
        ("F8_E5M2", [0.0, two(-16), 0.5, infinity, nan, -0.0, nan]),
        ("F8_E4M3FNUZ", [0.0, two(-10), 0.5, 192.0, 240.0, nan, -224.0]),
        ("F8_E5M2FNUZ", [0.0, two(-17), 0.25, 32768.0, 57344.0, nan, -49152.0]),
        ("F8_E8M0", [two(-127), two(-126), two(-71), 0.125, 1.0, 2.0, two(127)]),
    ];
    for (dtype, expected) in expected {
        let narrow = tensor(dtype, "[7]", &[0, 1, 0x38, 0x7c, 0x7f, 0x80, 0xfe]);
        for wide in [narrow.cast::<bf16>().map(AnyTensor::from), Ok(narrow)] {
            assert_eq!(format!("{:?}", values(wide)), format!("{expected:?}"), "{dtype}");
        }
    }
}
