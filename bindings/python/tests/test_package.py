"""Tests of the installed wheel."""

import re
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import tensorheap

COMMAND = Path(sysconfig.get_path("scripts")) / "tensorheap"


def run(source, *options):
    """Runs Python on the heap, and returns what it wrote to standard error."""
    command = [COMMAND, "run", *options, "--", sys.executable, "-W", "error", "-c", "import tensorheap\n" + source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_without_the_heap_the_error_says_how_to_start_it():
    assert not tensorheap.active()
    for call in (tensorheap.stats, tensorheap.trim, tensorheap.configure):
        with pytest.raises(tensorheap.NotActiveError, match="tensorheap run -- python"):
            call()


def test_importing_changes_nothing():
    check = "assert not {'torch', 'numpy'} & set(sys.modules) and 'tensorheap_' not in open('/proc/self/maps').read()"
    subprocess.run([sys.executable, "-c", f"import sys, tensorheap; {check}"], check=True)


def test_stats_follow_an_array_and_trim_gives_it_back():
    run("""
import numpy
assert tensorheap.active()
array = numpy.ones(64 << 20, "u1")
live = tensorheap.stats().live_bytes
del array
assert live - tensorheap.stats().live_bytes > 63 << 20 and tensorheap.stats().peak_bytes >= live
tensorheap.reset_peak()
assert tensorheap.stats().peak_bytes < live - (60 << 20)
tensorheap.trim()
assert tensorheap.stats().cached_bytes < 8 << 20
""")


def test_configure_changes_what_is_named_or_nothing():
    run("""
import pytest
default = tensorheap.configure()
assert (default.limit_bytes, default.cache_cap_bytes, default.delay, default.huge_pages) == (None, None, 1, True)
for bad in ({"limit_bytes": -1}, {"limit_bytes": "1G"}, {"delay": float("nan")}, {"huge_pages": "no"}):
    pytest.raises((TypeError, ValueError), tensorheap.configure, cache_cap_bytes=5, **bad)
assert tensorheap.configure() == default
tensorheap.configure(limit_bytes=1 << 30, delay=0.25, background_thread=False)
assert tensorheap.configure(cache_cap_bytes=7) == tensorheap.Settings(
    limit_bytes=1 << 30, cache_cap_bytes=7, delay=0.25, huge_pages=True, background_thread=False
)
assert tensorheap.configure(limit_bytes=None, delay=float("inf")).limit_bytes is None
""")


def test_under_a_limit_numpy_raises_and_the_program_goes_on():
    source = """
import numpy, pytest
pytest.raises(MemoryError, numpy.ones, 1 << 29)
assert numpy.ones(1 << 20).sum() == 1 << 20
"""
    run(source, "--limit", "1GiB")


def test_a_program_with_one_thread_forks_with_one():
    # Python 3.12 and later warn otherwise.
    run("""
import os
held = bytearray(64 << 20)
assert len(os.listdir("/proc/self/task")) == 2
if os.fork() == 0:
    os._exit(0)
assert len(os.listdir("/proc/self/task")) == 1 and os.wait()[1] == 0
""")


def test_stats_end_the_run():
    peak = re.fullmatch(r"tensorheap: peak (\d+) bytes .*, live .*, cached .*\n", run("bytearray(50 << 20)", "--stats"))
    assert 50 << 20 < int(peak[1]) < 70 << 20


def test_the_command_has_the_version_of_the_package():
    assert subprocess.check_output([COMMAND, "--version"], text=True).split()[1] == metadata.version("tensorheap")


def test_the_wheel_needs_no_newer_glibc_than_pytorch():
    for path in (COMMAND, Path(sysconfig.get_path("data")) / "lib/libtensorheap_malloc.so"):
        assert max(int(minor) for minor in re.findall(rb"GLIBC_2\.(\d+)", path.read_bytes())) <= 28
