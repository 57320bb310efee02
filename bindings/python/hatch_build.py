"""Builds the command and the library into the wheel. Zig links them, so that they need no newer glibc than PyTorch."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

GLIBC = "2.28"

# What cargo needs to load the workspace. A source distribution carries them in `rust/`.
RUST = [
    "Cargo.toml",
    "Cargo.lock",
    "build.rs",
    "README.md",
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "src",
    "examples",
    "tests",
    "loom-tests",
    "bindings/malloc",
]


class Rust(BuildHookInterface):  # type: ignore[misc, type-arg, unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        root = here / "rust" if (here / "rust").is_dir() else here.parent.parent
        if self.target_name == "sdist":
            paths = [root / name for name in RUST] + [*root.glob("benches/*.rs"), root / "benches/device"]
            build_data["force_include"] |= {str(path): f"rust/{path.relative_to(root)}" for path in paths}
            return
        if sys.platform != "linux" or not shutil.which("cargo"):
            raise RuntimeError("building tensorheap needs Linux, and Rust 1.94 or later with cargo on the PATH")

        target = f"{platform.machine()}-unknown-linux-gnu.{GLIBC}"
        cargo = ["cargo-zigbuild", "zigbuild", "--locked", "--release", "--features", "cli", "--target", target]
        environment = os.environ | {"CARGO_ZIGBUILD_PYTHON_PATH": sys.executable}
        lines = subprocess.check_output([*cargo, "--message-format=json-render-diagnostics"], cwd=root, env=environment)
        messages = [json.loads(line) for line in lines.splitlines()]
        (command,) = (message["executable"] for message in messages if message.get("executable"))
        (library,) = (
            path
            for message in messages
            if "out_dir" in message
            for path in Path(message["out_dir"]).glob("libtensorheap*.so")
        )

        build_data["shared_scripts"][command] = "tensorheap"
        build_data["shared_data"][str(library)] = f"lib/{library.name}"
        build_data["shared_data"][str(root / "bindings/malloc/include/tensorheap.h")] = "include/tensorheap.h"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
