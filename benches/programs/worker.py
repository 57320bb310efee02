"""Runs one program: a step for each line read, answered by a line of JSON with what the step cost."""

import ctypes
import json
import os
import random
import resource
import sys
import time
import zlib

import numpy as np
from programs import PROGRAMS


def spent() -> dict[str, float]:
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return {
        "seconds": time.perf_counter(),
        "system": sum(usage.ru_stime for usage in usages),
        "faults": sum(usage.ru_minflt for usage in usages),
    }


def main() -> None:
    # The loader only warns of a library that it cannot find, and some builds of mimalloc leave `malloc` alone.
    ours, glibcs = (ctypes.cast(ctypes.CDLL(name).malloc, ctypes.c_void_p).value for name in (None, "libc.so.6"))
    if "LD_PRELOAD" in os.environ and ours == glibcs:
        sys.exit(f"{os.environ['LD_PRELOAD']} has not replaced malloc")

    random.seed(0)
    steps = PROGRAMS[sys.argv[1]]()
    next(steps)
    print(json.dumps({"pid": os.getpid()}), flush=True)
    for _ in sys.stdin:
        before = spent()
        result = next(steps)
        cost = {name: value - before[name] for name, value in spent().items()}
        print(json.dumps(cost | {"checksum": zlib.crc32(np.asarray(result).tobytes())}), flush=True)


if __name__ == "__main__":
    main()
