//! The content decides the format.

use super::*;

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
fn a_file_opens_whatever_its_name() {
    let folder = tempfile::tempdir().unwrap();
    let array = plain_npy("'|u1'", "(1,)", &[7]);
    for file in [one_tensor("U8", "[1]", "[0,1]", &[7]), zip(&[("x.npy", &array)], Deflated), array] {
        for name in ["x", "x.sft", "x.npy", "x.npz", "x.json", "x.safetensors"] {
            fs::write(folder.path().join(name), &file).unwrap();
            assert_eq!(values(Safetensors::open(folder.path().join(name)).unwrap().get("x")), [7.0]);
        }
    }
}

#[test]
fn a_header_whose_length_spells_a_signature_is_still_safetensors() {
    for start in [*b"{\0\0\0", *b"<\0\0\0", *b"\x80\x02\0\0", *b"\x1f\x8b\0\0", *b"\xff\xfe\0\0", *b"BZh\0"] {
        let header = "{}".to_owned() + &" ".repeat(u32::from_le_bytes(start) as usize - 2);
        assert_eq!(Safetensors::from_bytes(safetensors(&header, &[])).unwrap().names().len(), 0);
    }
}

#[test]
fn another_format_is_named_for_what_it_is() {
    let cases: [(&[u8], _); _] = [
        (&zip(&[("model/data.pkl", b"\x80\x02}."), ("model/data/0", b"")], Stored), "`torch.save`"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", "`torch.save`"),
        (b"\x80\x04\x95\x20\0\0\0\0\0\0\0}", "pickle"),
        (&zip(&[("config.json", b"{}")], Deflated), "a zip archive, but no .npz"),
        (b"GGUF\x03\0\0\0\0\0\0\0", "GGUF"),
        (b"\x89HDF\r\n\x1a\n\0\0\0\0", "HDF5"),
        (b"\x1f\x8b\x08\0\0\0\0\0\x02\x03", "gzip"),
        (b"version 1\noid sha256:0", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (b"{\"hidden_size\": 384}", "JSON"),
        (
            b"1.0,2.0,3.0\n",
            r#"not safetensors, an index of shards, .npy or .npz: it begins with "1.0,2.0,3.0\n""#,
        ),
    ];
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for (file, name) in cases {
        fs::write(&path, file).unwrap();
        for error in [message(Safetensors::open(&path)), message(read_npy(&path))] {
            assert!(error.starts_with(path.to_str().unwrap()) && error.contains(name), "{error}");
        }
    }
}

#[test]
fn reading_one_array_from_a_container_says_how_to_open_it() {
    for (file, name) in [(safetensors("{}", &[]), "safetensors"), (zip(&[], Stored), "an .npz archive")] {
        assert!(
            message(npy_from_bytes(&file)).ends_with(&format!("{name}: open it with `Safetensors::open`"))
        );
    }
}
