//! A model's folder, and its index of shards.

use super::*;
use serde_json::{Value, json};

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";

fn save(path: &Path, tensors: &[(&str, f32)], metadata: &[(&str, &str)]) {
    let tensors = tensors.iter().map(|&(name, value)| (name, Tensor::full(&[16], value)));
    save_safetensors(path, tensors, metadata).unwrap();
}

fn write_index(folder: &Path, weight_map: Value) {
    let index = json!({ "metadata": { "total_size": 192, "step": 7 }, "weight_map": weight_map });
    fs::write(folder.join(INDEX), format!("{index:#}\n")).unwrap();
}

fn model() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    save(&folder.path().join(FIRST), &[("a", 1.0), ("c", 3.0)], &[("format", "pt"), ("hash", "1")]);
    save(&folder.path().join(SECOND), &[("b", 2.0)], &[("format", "pt"), ("hash", "2")]);
    write_index(folder.path(), json!({ "a": FIRST, "b": SECOND, "c": format!("./{FIRST}") }));
    folder
}

fn first_values(opened: &Safetensors) -> Vec<(&str, f64)> {
    opened.names().map(|name| (name, values(opened.get(name))[0])).collect()
}

#[test]
fn a_sharded_model_opens_and_maps_by_its_index_or_its_folder() {
    let folder = model();
    for path in [folder.path(), &folder.path().join(INDEX)] {
        for (opened, copies) in [(Safetensors::open(path).unwrap(), true), (map(path), false)] {
            assert_eq!(first_values(&opened), [("a", 1.0), ("c", 3.0), ("b", 2.0)]);
            assert_eq!(opened.get("b").unwrap().is_unique(), copies);
            let metadata = [("format", "pt"), ("hash", "1"), (&format!("{SECOND}:hash"), "2"), ("step", "7")];
            assert_eq!(opened.metadata(), metadata.into());
        }
    }
}

#[test]
fn the_index_chooses_between_two_shards_and_hides_no_tensor() {
    let folder = model();
    save(&folder.path().join(SECOND), &[("a", 9.0), ("b", 2.0), ("unlisted", 4.0)], &[]);
    let opened = Safetensors::open(&folder).unwrap();
    assert_eq!(first_values(&opened), [("a", 1.0), ("c", 3.0), ("b", 2.0), ("unlisted", 4.0)]);
}

#[test]
fn an_index_may_come_from_a_windows_editor_and_name_npy_files() {
    let folder = tempfile::tempdir().unwrap();
    save_npy(folder.path().join("0.npy"), &Tensor::full(&[], 5u8)).unwrap();
    fs::write(
        folder.path().join("x.index.json"),
        "\u{feff}\r\n{\"weight_map\":\r\n{\"a/b\": \"0.npy\"}}\r\n",
    )
    .unwrap();
    assert_eq!(first_values(&Safetensors::open(&folder).unwrap()), [("a/b", 5.0)]);
}

#[test]
#[cfg(unix)]
fn a_hub_cache_of_links_opens() {
    let (blobs, snapshot) = (model(), tempfile::tempdir().unwrap());
    for (name, blob) in [(INDEX, "0"), (FIRST, "1"), (SECOND, "2")] {
        fs::rename(blobs.path().join(name), blobs.path().join(blob)).unwrap();
        std::os::unix::fs::symlink(blobs.path().join(blob), snapshot.path().join(name)).unwrap();
    }
    assert_eq!(first_values(&Safetensors::open(&snapshot).unwrap()).len(), 3);
}

#[test]
fn a_shard_outside_the_folder_is_refused_though_it_exists() {
    let outer = model();
    let folder = outer.path().join("inner");
    fs::create_dir(&folder).unwrap();
    let shards = [format!("../{FIRST}"), format!("../inner/../{FIRST}"), ".".into(), String::new()];
    for shard in shards.map(Value::from).into_iter().chain([json!(outer.path().join(FIRST)), json!(3)]) {
        write_index(&folder, json!({ "a": shard }));
        let cause = format!(r#"{INDEX}: the shard of "a" is {shard}, not a file inside the index's folder"#);
        assert!(message(Safetensors::open(&folder)).ends_with(&cause));
    }
}

#[test]
fn an_incomplete_download_names_what_is_wrong() {
    let folder = model();
    let check = |cause: String| {
        let error = message(Safetensors::open(&folder));
        assert!(error.contains(&cause), "{error}");
    };
    let second = folder.path().join(SECOND);
    save(&second, &[("z", 0.0)], &[]);
    check(format!(r#"the shard "{SECOND}" lacks the tensor "b""#));
    fs::write(&second, &fs::read(&second).unwrap()[..100]).unwrap();
    check(format!("{SECOND}: the file is truncated"));
    fs::copy(folder.path().join(INDEX), &second).unwrap();
    check(format!("{SECOND}: this is JSON"));
    fs::remove_file(&second).unwrap();
    check(format!(r#"{INDEX}: the shard "{SECOND}" is missing"#));
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    check(format!(r#"the folder has the shard "{FIRST}", but no index"#));
}

#[test]
fn a_folder_opens_if_it_is_clear_which_model_is_meant() {
    let folder = tempfile::tempdir().unwrap();
    let add = |name, value| save(&folder.path().join(name), &[("x", value)], &[]);
    fs::write(folder.path().join("pytorch_model.bin"), "").unwrap();
    assert!(message(Safetensors::open(&folder)).ends_with(r#"among its files: ["pytorch_model.bin"]"#));
    add("._unet.safetensors", 0.0);
    add("unet.safetensors", 1.0);
    assert_eq!(first_values(&map(folder.path())), [("x", 1.0)]);
    add("vae.safetensors", 2.0);
    assert!(
        message(Safetensors::open(&folder)).ends_with(r#"one of ["unet.safetensors", "vae.safetensors"]"#)
    );
    add("model.safetensors", 3.0);
    assert_eq!(first_values(&map(folder.path())), [("x", 3.0)]);
}
