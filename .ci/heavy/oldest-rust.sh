# Sourced by checks: puts the oldest supported Rust first on PATH, with std for other platforms and std's
# source, all from conda-forge. Needs micromamba.
set -euo pipefail
version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
toolchain=$PWD/target/rust-$version
if [[ ! -x $toolchain/bin/rustc ]]; then
    # Its dependencies are a C toolchain, and the system's will do.
    micromamba create --quiet --yes --no-deps --prefix "$toolchain" --override-channels --channel conda-forge \
        rust{,-src,-std-{{x86_64,aarch64}-unknown-linux-gnu,aarch64-apple-darwin,x86_64-pc-windows-msvc}}="$version"
fi
export PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=$PWD/target/oldest-rust CARGO_PROFILE_DEV_DEBUG=0
[[ $(rustc --version) == "rustc $version."* ]]
