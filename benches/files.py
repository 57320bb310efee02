"""numpy's side of `files.rs`: writes the files into a folder, then times a load for each line of input."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np


def write(folder: Path) -> None:
    values = np.random.default_rng(0).integers(0, 256, 1 << 24).astype(np.float32)
    np.save(folder / "4 KiB.npy", values[:1024])
    np.save(folder / "64 MiB.npy", values)
    np.save(folder / "big-endian.npy", values.astype(">f4"))
    np.save(folder / "Fortran, square.npy", values.reshape(4096, -1, order="F"))
    np.save(folder / "Fortran, 128 columns.npy", values.reshape(-1, 128, order="F"))
    np.savez(folder / "stored.npz", *np.split(values, 16))
    np.savez_compressed(folder / "compressed.npz", *np.split(values, 16))


def seconds_to_load(path: Path, convert: bool) -> float:
    start = time.perf_counter()
    loaded: Any = np.load(path)
    arrays = list(loaded.values()) if path.suffix == ".npz" else [loaded]
    if convert:
        arrays = [np.ascontiguousarray(array, np.float32) for array in arrays]
    return time.perf_counter() - start


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        mode, name = line.rstrip("\n").split(" ", 1)
        print(seconds_to_load(Path(sys.argv[1], name), mode == "convert"), flush=True)
