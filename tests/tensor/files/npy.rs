//! `.npy`, as numpy reads it.

use super::*;
use tensorheap::tensor::DType;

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
        (plain_npy("'<f4'", "(1000000, 1000000)", &[]), "truncated"),
        (plain_npy("'<f4'", "(4294967296, 4294967296)", &[]), "overflows"),
        (plain_npy("'<f4'", "(-1,)", &[]), "in place of the length of an axis"),
        (plain_npy("'<c16'", "()", &[0; 16]), r#"dtype "<c16" is not supported"#),
        (plain_npy("'<V2'", "()", &[0; 2]), "as numpy saves bf16. If so, take `numpy.load(path).view("),
        (plain_npy("'|O'", "()", &[]), r#"dtype "|O" is not supported"#),
        (plain_npy("[('a', '<f4')]", "()", &[]), "structured"),
        (npy("{'descr': '|u1', 'shape': ()}", &[1]), r#"lacks "fortran_order""#),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "claims 4294967295 bytes"),
        (b"\x93NUMPY\x04\x00\x00\x00".to_vec(), "version 4.0"),
    ];
    for (file, cause) in cases {
        let error = message(npy_from_bytes(&file));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_dtype_is_read_by_its_code_its_letter_or_its_name() {
    for descr in ["'float32'", "'single'", "'f'", "'=f'", "'|f4'", "u'f4'", "\"f4\""] {
        assert_eq!(
            values(npy_from_bytes(&plain_npy(descr, "(1,)", &1.5f32.to_ne_bytes()))),
            [1.5],
            "{descr}"
        );
    }
    for (descr, dtype) in
        [("'b'", DType::I8), ("'b1'", DType::Bool), ("'?'", DType::Bool), ("'>d'", DType::F64)]
    {
        assert_eq!(npy_from_bytes(&plain_npy(descr, "()", &[0; 8])).unwrap().dtype(), dtype);
    }
}

#[test]
fn python_2s_literals_are_read() {
    let file = npy("{u'descr': u'|u1', u'fortran_order': False, u'shape': (2L, 1L)}", &[3, 4]);
    assert_eq!(values(npy_from_bytes(&file)), [3.0, 4.0]);
}

#[test]
fn any_byte_but_zero_is_true() {
    let bytes = [0, 255, 1, 2];
    for file in [plain_npy("'|b1'", "(4,)", &bytes), one_tensor("BOOL", "[4]", "[0,4]", &bytes)] {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        fs::write(&path, file).unwrap();
        for opened in [Safetensors::open(&path).unwrap(), map(&path)] {
            let bools = opened.get(opened.names().next().unwrap()).unwrap().downcast::<bool>().unwrap();
            assert_eq!(bytemuck::cast_slice::<_, u8>(bools.as_slice().unwrap()), [0, 1, 1, 1]);
        }
    }
}

#[test]
fn the_halves_of_a_big_endian_complex_number_stay_in_order() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    save_npy(&path, &npy_from_bytes(&plain_npy("'>c8'", "()", &[1, 2, 3, 4, 5, 6, 7, 8])).unwrap()).unwrap();
    assert!(fs::read(&path).unwrap().ends_with(&[4, 3, 2, 1, 8, 7, 6, 5]));
}

#[test]
fn appended_arrays_follow_the_first() {
    let folder = tempfile::tempdir().unwrap();
    let (path, array) = (folder.path().join("log.npy"), |data| plain_npy("'|u1'", "(2,)", data));
    fs::write(&path, [array(&[1, 2]), array(&[3, 4]), array(&[5])].concat()).unwrap();
    assert_eq!(values(read_npy(&path)), [1.0, 2.0]);
    for opened in [Safetensors::open(&path).unwrap(), map(&path)] {
        assert!(opened.names().eq(["log", "log.1", "log.2"]));
        assert_eq!(values(opened.get("log.1")), [3.0, 4.0]);
        assert!(message(opened.get("log.2")).contains("truncated"));
    }
    assert!(Safetensors::from_bytes(array(&[1, 2, 0, 0, 0])).unwrap().names().eq(["array"]));
}

/// Under the tighter budget there is only the buffer on the stack, which every shape here exceeds.
#[test]
fn fortran_order_is_turned_in_any_shape_with_any_room() {
    let shapes =
        [&[700, 500][..], &[9000, 3], &[3, 9000], &[5000, 70], &[90, 100, 1, 3], &[3, 2, 70, 80], &[4, 0, 5]];
    for shape in shapes {
        let (reversed, axes): (Vec<_>, Vec<_>) = shape.iter().copied().zip(0..shape.len()).rev().unzip();
        let stored = Tensor::from_fn(&reversed, |index| index as u32);
        let lens: String = shape.iter().map(|len| format!("{len},")).collect();
        let header = format!("{{'descr': '>u4', 'fortran_order': True, 'shape': ({lens})}}");
        let file = npy(&header, &Vec::from_iter(stored.iter().flat_map(u32::to_be_bytes)));
        let expected = stored.permute(&axes).unwrap().optimize();
        for content in [zip(&[("array.npy", &file)], Stored), file] {
            let opened = Safetensors::from_bytes(content).unwrap();
            for limit in [expected.storage_bytes(), usize::MAX] {
                let memory = Budgeted::new(TensorHeap, Budget::new(limit));
                let found = opened.get_in("array", memory).unwrap().downcast::<u32>().unwrap();
                assert!(found.is_contiguous() && found == expected, "{shape:?}");
            }
        }
    }
}
