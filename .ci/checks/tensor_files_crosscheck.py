"""Has tensorheap read what Python wrote, and Python read what tensorheap wrote.

Tensors enter in one format and leave in the other, so a reader's fault cannot cancel a writer's.
Usage: tensor_files_crosscheck.py EXAMPLES_FOLDER [MODEL_FOLDER...]
"""

import functools
import gzip
import itertools
import json
import math
import pickle
import string
import struct
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Arrays = dict[str, NDArray[Any]]

CODES = ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
# The types that numpy lacks, as safetensors and ml_dtypes name them.
NARROW_FLOATS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
SHAPES = [(), (0,), (5,), (3, 0, 2), (67, 70), (2, 3, 1, 4, 2, 3)]


def run(example: str, *paths: Path | str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([Path(sys.argv[1], example), *paths], capture_output=True, text=True, check=False)


def output(example: str, *paths: Path | str) -> str:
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


def gathered(folder: Path, *inputs: Path) -> Arrays:
    output("convert_tensors", *inputs, folder / "ours.sft")
    return load_file(folder / "ours.sft")


def metadata(file: Path) -> dict[str, str]:
    with safetensors.safe_open(file, "numpy") as opened:
        return opened.metadata() or {}


def check_npy_and_npz(folder: Path) -> None:
    expected, stored = {}, {}
    forms = itertools.product(samples().items(), ["little", "big"], [False, True], [1, 2, 3])
    for (name, array), endian, fortran, version in forms:
        name = f"{name}.{endian}.{fortran}.v{version}"
        stored[name] = array.astype(array.dtype.newbyteorder(">" if endian == "big" else "<"), "F" if fortran else "C")
        with open(folder / f"{name}.npy", "wb") as file:
            np.lib.format.write_array(file, stored[name], (version, 0))
        expected[name] = array
    assert_same(gathered(folder, *(folder / f"{name}.npy" for name in expected)), expected)
    for save in [np.savez, np.savez_compressed]:
        save(folder / "all.npz", allow_pickle=False, **stored)
        assert_same(gathered(folder, folder / "all.npz"), expected)
    print(f"{len(expected)} of numpy's arrays came back from .npy and from both kinds of .npz")


def check_spellings(folder: Path) -> None:
    """Every name, letter and code that numpy reads as a supported dtype, in Python 2's literals."""
    warnings.simplefilter("ignore")
    codes = [order + code for order in ["", *"<>=|"] for code in [*string.ascii_letters, "?", *CODES]]
    expected = {}
    for index, spelling in enumerate([*np.sctypeDict, *codes]):
        header = f"{{u'descr': u'{spelling}', u'fortran_order': False, u'shape': (2L,)}}".encode()
        path = folder / f"{index}.npy"
        path.write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(range(16)))
        try:
            array = np.load(path)
        except ValueError:
            continue
        if array.dtype.str[1:] in CODES:
            expected[path.stem] = array.astype(array.dtype.newbyteorder("<"))
    assert_same(gathered(folder, *(folder / f"{name}.npy" for name in expected)), expected)
    print(f"{len(expected)} spellings of a dtype were read as numpy reads them")


def check_export(model: Path, expected: Arrays, expected_metadata: dict[str, str], folder: Path) -> None:
    """To a folder of `.npy` files and back."""
    before, exported = set(folder.iterdir()), folder / "exported"
    output("convert_tensors", model, exported)
    assert set(folder.iterdir()) == before | {exported}
    files = json.loads((exported / "tensors.index.json").read_text())["weight_map"]
    assert {file.lower() for file in files.values()} == {file.name.lower() for file in exported.glob("*.npy")}
    assert len({file.lower() for file in files.values()}) == len(expected)
    assert_same({name: np.load(exported / file) for name, file in files.items()}, expected)
    assert_same(gathered(folder, exported), expected)
    assert metadata(folder / "ours.sft") == expected_metadata


def check_names_and_metadata(folder: Path) -> None:
    names = ["conv1/conv/kernel:0", "../x", "..", "..\\x", f"{folder}/x", "a/b", "a_b", "A_b", "", "nul", "é" * 300]
    arrays = samples() | {name: np.array([index]) for index, name in enumerate(names)}
    notes = {"format": "np", "total_size": "1", "note": 'é "\n'}
    save_file(arrays, folder / "ae.sft", notes)
    check_export(folder / "ae.sft", arrays, notes, folder)
    print(f"{len(arrays)} of safetensors' tensors came back through .npy, with their names and metadata")


def sums(model: Path) -> dict[str, float]:
    rows = [line.split() for line in output("open_weights", "--sum", model).splitlines()[1:-1]]
    return {row[0]: float(row[-1]) for row in rows}


def check_sums(model: Path, expected: Arrays) -> None:
    found = sums(model)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        values = array.astype(np.float64)
        assert abs(found[name] - values.sum()) <= 1e-4 + 1e-6 * np.abs(values).sum(), name


def check_narrow_floats(folder: Path) -> None:
    theirs, ours = folder / "theirs.safetensors", folder / "ours.safetensors"
    arrays: Arrays = {}
    for code, name in NARROW_FLOATS.items():
        dtype = np.dtype(getattr(ml_dtypes, name))
        patterns = np.arange(256, dtype=np.uint8).repeat(dtype.itemsize).view(dtype)
        arrays |= {f"{code}.{index}": patterns[index : index + 1] for index in range(256)}
    save_file(arrays, theirs)
    found = sums(theirs)
    np.testing.assert_array_equal([found[name] for name in arrays], [float(one[0]) for one in arrays.values()])
    output("convert_tensors", theirs, ours)
    deserialize: Callable[[bytes], Any] = safetensors.deserialize
    before, after = (dict(deserialize(file.read_bytes())) for file in [theirs, ours])
    assert before == after and {tensor["dtype"] for tensor in after.values()} == NARROW_FLOATS.keys()
    print(f"{len(arrays)} narrow floats were widened as by ml_dtypes, and saved bit for bit")


def check_bf16_advice(folder: Path) -> None:
    values = np.array([1.0, -2.5, 0.125], ml_dtypes.bfloat16)
    np.save(folder / "x.npy", values)
    assert "view(ml_dtypes.bfloat16)" in run("open_weights", folder / "x.npy").stderr
    save_file({"x": np.load(folder / "x.npy").view(ml_dtypes.bfloat16)}, folder / "x.safetensors")
    check_sums(folder / "x.safetensors", {"x": values})


def check_exports_are_whole_or_absent(folder: Path) -> None:
    good, bad, target = folder / "good.sft", folder / "bad.sft", folder / "out"
    save_file({"a": np.ones(2)}, good)
    save_file({"a": np.zeros(2), "z": np.zeros(2, ml_dtypes.bfloat16)}, bad)
    assert 'tensor "z": .npy has no bf16' in run("convert_tensors", bad, target).stderr
    assert set(folder.iterdir()) == {good, bad}
    # What a killed export leaves.
    (folder / ".out.draft").mkdir()
    (folder / ".out.draft/stale.npy").touch()
    for source, status in [(good, 0), (bad, 1), (good, 0)]:
        assert run("convert_tensors", source, target).returncode == status
        assert set(folder.rglob("*")) == {good, bad, target, target / "a.npy", target / "tensors.index.json"}
        assert np.load(target / "a.npy").sum() == 2
    # One that is cut short between two files, here by a folder in the second one's place.
    save_file({"a": np.zeros(2), "b": np.zeros(2)}, good)
    (target / "b.npy").mkdir()
    assert run("convert_tensors", good, target).returncode == 1
    assert run("open_weights", target).returncode == 1


def check_refusals(folder: Path) -> None:
    odd = folder / "odd.npy"
    causes = {"c16": "<c16", "O": "|O", "U3": "<U3", "M8[s]": "<M8[s]", "f4,i2": "structured"}
    for dtype, cause in causes.items():
        np.save(odd, np.zeros(2, dtype))
        assert cause in run("open_weights", odd).stderr, dtype
    for cause, content in {"gzip": gzip.compress(odd.read_bytes()), "pickle": pickle.dumps(np.zeros(2))}.items():
        odd.write_bytes(content)
        assert cause in run("open_weights", odd).stderr


def check_model(model: Path, folder: Path) -> None:
    shards = sorted(model.glob("*.safetensors"))
    expected = {name: array for shard in shards for name, array in load_file(shard).items()}
    check_sums(model, expected)
    check_export(model, expected, metadata(shards[0]), folder)
    print(f"{len(expected)} tensors in {len(shards)} files of {model.name} are equal")


def main() -> None:
    checks: list[Callable[[Path], None]] = [
        check_npy_and_npz,
        check_spellings,
        check_names_and_metadata,
        check_narrow_floats,
        check_bf16_advice,
        check_exports_are_whole_or_absent,
        check_refusals,
        *(functools.partial(check_model, Path(model)) for model in sys.argv[2:]),
    ]
    for check in checks:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))


if __name__ == "__main__":
    main()
