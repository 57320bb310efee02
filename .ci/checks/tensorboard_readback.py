"""Checks the event files in two folders: see `tensorboard` beside this file."""

import math
import sys
import time

from tensorboard.backend.event_processing import event_accumulator


def read_values(folder: str) -> dict[str, list[float]]:
    run = event_accumulator.EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
    assert run.file_version == 2, run.file_version
    scalars = {tag: run.Scalars(tag) for tag in run.Tags()["scalars"]}
    for tag, events in scalars.items():
        assert [event.step for event in events] == list(range(len(events))), tag
        assert all(abs(event.wall_time - time.time()) < 86400 for event in events), tag
    print(f"tensorboard read {sum(map(len, scalars.values()))} values back")
    return {tag: [event.value for event in events] for tag, events in scalars.items()}


def check_known(values: dict[str, list[float]]) -> None:
    """What the test `values_reach_the_file_on_flush_and_on_drop` wrote."""
    long_tag = "é" * 100 + "/cache_hit_s"
    counts = {tag: len(series) for tag, series in values.items()}
    assert counts == {
        "known/cache_miss_s": 300,
        long_tag: 1,
        "train/cache_hit_s": 3,
        "train/cache_miss_s": 1,
        "train/preload_1k_obj_s": 2,
    }, counts
    assert values["known/cache_miss_s"] == [step / 8 for step in range(300)]
    assert math.isclose(values[long_tag][0], 40e-9, rel_tol=1e-6)


def check_epochs(values: dict[str, list[float]]) -> None:
    """One duration for each read of three epochs over 401 files."""
    reads = len(values["dataset/cache_hit_s"]) + len(values["dataset/cache_miss_s"])
    assert reads == 3 * 401, reads


if __name__ == "__main__":
    check_known(read_values(sys.argv[1]))
    check_epochs(read_values(sys.argv[2]))
