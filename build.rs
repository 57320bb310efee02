//! Names what the code cannot ask about on a stable compiler. With the feature `cli`, it also builds the `malloc`
//! library for the command to carry, since `cargo install` installs nothing but executables.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// A link to the library's sources. Cargo leaves their own folder out of this package.
const SOURCES: &str = "src/bin/tensorheap/run/malloc";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let has =
        |variable, value| env::var(variable).is_ok_and(|list| list.split(',').any(|found| found == value));
    let is_native = has("CARGO_CFG_TARGET_OS", "linux")
        && has("CARGO_CFG_TARGET_POINTER_WIDTH", "64")
        && env::var_os("CARGO_CFG_MIRI").is_none();
    let watchers = ["address", "hwaddress", "leak", "memory", "thread"];
    define("native", is_native);
    define("sanitized", watchers.into_iter().any(|sanitizer| has("CARGO_CFG_SANITIZE", sanitizer)));
    define("address_sanitizer", has("CARGO_CFG_SANITIZE", "address"));

    let runs_programs = has("CARGO_FEATURE_CLI", "1") && is_native && has("CARGO_CFG_TARGET_ENV", "gnu");
    if runs_programs { build_library() } else { Ok(()) }
}

fn define(name: &str, holds: bool) {
    println!("cargo::rustc-check-cfg=cfg({name})");
    if holds {
        println!("cargo::rustc-cfg={name}");
    }
}

fn build_library() -> io::Result<()> {
    ["src/heap", "src/os", "src/poison.rs", "src/size.rs", "src/sync", SOURCES]
        .iter()
        .for_each(|path| println!("cargo::rerun-if-changed={path}"));
    let (root, out) = (PathBuf::from(variable("CARGO_MANIFEST_DIR")), PathBuf::from(variable("OUT_DIR")));
    let (project, target) = (out.join("malloc"), variable("TARGET"));
    fs::create_dir_all(&project)?;
    fs::write(project.join("Cargo.toml"), manifest(&root))?;
    // The same versions, which have been fetched already.
    if let Ok(lock) = fs::read(root.join("Cargo.lock")) {
        fs::write(project.join("Cargo.lock"), lock)?;
    }

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--quiet", "--release", "--offline", "--target"]).arg(&target);
    cargo.arg("--manifest-path").arg(project.join("Cargo.toml")).arg("--target-dir").arg(&project);
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        cargo.arg(format!("--config=target.{}.linker={linker:?}", target.display()));
    }
    // Whatever the command is being checked or instrumented with is not for the programs that it runs.
    cargo
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_CFG_SANITIZE")
        .env_remove("CARGO_FEATURE_CLI");
    if !cargo.status()?.success() {
        return Err(io::Error::other("building libtensorheap_malloc.so failed"));
    }
    fs::copy(
        project.join(target).join("release/libtensorheap_malloc.so"),
        out.join("libtensorheap_malloc.so"),
    )?;
    Ok(())
}

fn variable(name: &str) -> std::ffi::OsString {
    env::var_os(name).expect("cargo sets it")
}

fn manifest(root: &Path) -> String {
    let source = root.join(SOURCES).join("lib.rs");
    format!(
        r#"
        workspace = {{}}
        package = {{ name = "tensorheap-malloc", edition = "2024" }}
        lib = {{ path = {source:?}, crate-type = ["cdylib"] }}
        profile.release = {{ lto = true, panic = "abort", codegen-units = 1 }}
        dependencies.libc = "0.2"
        dependencies.tensorheap = {{ path = {root:?}, default-features = false, features = ["_sampler", "static-tls"] }}
        "#
    )
}
