"""Has tensorheap read what Python wrote, and Python read what tensorheap wrote.

Tensors enter in one format and leave in the other, so a reader's fault cannot cancel a writer's.
Usage: tensor_files_crosscheck.py EXAMPLES_FOLDER [MODEL.safetensors...]
"""

import itertools
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Arrays = dict[str, NDArray[Any]]

CODES = ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
SHAPES = [(), (0,), (5,), (3, 0, 2), (67, 70), (2, 3, 1, 4, 2, 3)]


def run(example: str, *paths: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([Path(sys.argv[1], example), *paths], capture_output=True, text=True, check=False)


def output(example: str, *paths: Path) -> str:
    result = run(example, *paths)
    assert result.returncode == 0, result.stderr
    return result.stdout


def samples() -> Arrays:
    """Every dtype in every shape, of random bits: NaNs, infinities and subnormals are among them."""
    random = np.random.default_rng(0)
    arrays = {}
    for code, shape in itertools.product(CODES, SHAPES):
        size = math.prod(shape) * np.dtype(code).itemsize
        bits = random.integers(0, 2 if code == "b1" else 256, size, dtype=np.uint8)
        arrays[f"{code}.rank{len(shape)}.{size}"] = bits.view(code).reshape(shape)
    return arrays


def assert_same(found: Arrays, expected: Arrays) -> None:
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def check_npy_to_safetensors(folder: Path) -> int:
    expected = {}
    forms = itertools.product(samples().items(), ["little", "big"], [False, True], [1, 2, 3])
    for (name, array), endian, fortran, version in forms:
        name = f"{name}.{endian}.{fortran}.v{version}"
        stored = array.astype(array.dtype.newbyteorder(">" if endian == "big" else "<"), "F" if fortran else "C")
        with open(folder / f"{name}.npy", "wb") as file:
            np.lib.format.write_array(file, stored, (version, 0))
        expected[name] = array
    saved = folder / "ours.safetensors"
    output("convert_tensors", *(folder / f"{name}.npy" for name in expected), saved)
    assert_same(load_file(saved), expected)
    with safetensors.safe_open(saved, "numpy") as opened:
        assert opened.metadata() == {"converted_by": "tensorheap"}
    return len(expected)


def check_safetensors_to_npy(file: Path, folder: Path) -> int:
    expected = load_file(file)
    output("convert_tensors", file, folder)
    assert_same({path.stem: np.load(path) for path in folder.iterdir()}, expected)
    return len(expected)


def check_mapped_sums(file: Path, expected: Arrays) -> None:
    rows = [line.split() for line in output("open_weights", file).splitlines()[1:-1]]
    assert {row[0] for row in rows} == expected.keys()
    for row in rows:
        values = expected[row[0]].astype(np.float64)
        assert abs(float(row[-1]) - values.sum()) <= 1e-4 + 1e-6 * np.abs(values).sum(), row


def check_bf16(folder: Path) -> None:
    """numpy has no such type, so it goes in and out as the upper halves of `float32`s."""
    values = np.array([[1.0, -2.5, 0.125], [256.0, 3.0, -7.0]], np.float32)
    halves = (values.view(np.uint32) >> 16).astype("<u2")
    spec = safetensors.TensorSpec(dtype="bfloat16", shape=[2, 3], data_ptr=halves.ctypes.data, data_len=halves.nbytes)
    theirs, ours = folder / "bf16.safetensors", folder / "bf16-again.safetensors"
    safetensors.serialize_file({"x": spec}, theirs)
    check_mapped_sums(theirs, {"x": values})
    output("convert_tensors", theirs, ours)
    expected = {"dtype": "BF16", "shape": [2, 3], "data": halves.tobytes()}
    assert safetensors.deserialize(ours.read_bytes()) == [("x", expected)]  # type: ignore[no-untyped-call]


def check_refusals(folder: Path) -> None:
    causes = {"c8": "<c8", "O": "|O", "U3": "<U3", "M8[s]": "<M8[s]", "f4,i2": "structured"}
    for dtype, cause in causes.items():
        np.save(folder / "odd.npy", np.zeros(2, dtype))
        assert cause in run("convert_tensors", folder / "odd.npy", folder).stderr, dtype
    np.savez(folder / "archive.npz", x=np.zeros(2))
    assert ".npz: unzip it" in run("convert_tensors", folder / "archive.npz", folder).stderr
    save_file({"../x": np.zeros(2)}, folder / "leaving.safetensors")
    assert "cannot have a file" in run("convert_tensors", folder / "leaving.safetensors", folder / "in").stderr


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"{check_npy_to_safetensors(folder)} of numpy's files came back as safetensors")
        theirs = folder / "theirs.safetensors"
        save_file(samples(), theirs, {"format": "np"})
        print(f"{check_safetensors_to_npy(theirs, folder / 'npy')} of safetensors' tensors came back as .npy")
        counts: Arrays = {code: np.arange(77).astype(code) for code in CODES}
        save_file(counts, theirs)
        check_mapped_sums(theirs, counts)
        check_bf16(folder)
        check_refusals(folder)
        for index, model in enumerate(map(Path, sys.argv[2:])):
            check_mapped_sums(model, load_file(model))
            print(f"{check_safetensors_to_npy(model, folder / str(index))} tensors of {model.name} are equal")


if __name__ == "__main__":
    main()
