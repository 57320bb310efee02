"""Checks the event file that `values_reach_the_file_on_flush_and_on_drop` wrote to the folder given."""

import math
import sys
import time

from tensorboard.backend.event_processing import event_accumulator  # type: ignore[import-untyped]


def main(folder: str) -> None:
    run = event_accumulator.EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
    scalars = {tag: run.Scalars(tag) for tag in run.Tags()["scalars"]}
    long_tag = "é" * 100 + "/cache_hit_s"

    assert run.file_version == 2, run.file_version
    counts = {tag: len(events) for tag, events in scalars.items()}
    assert counts == {
        "known/cache_miss_s": 300,
        long_tag: 1,
        "train/cache_hit_s": 3,
        "train/cache_miss_s": 1,
        "train/preload_1k_obj_s": 2,
    }, counts
    assert [event.value for event in scalars["known/cache_miss_s"]] == [step / 8 for step in range(300)]
    assert math.isclose(scalars[long_tag][0].value, 40e-9, rel_tol=1e-6)
    for tag, events in scalars.items():
        assert [event.step for event in events] == list(range(len(events))), tag
        assert all(abs(event.wall_time - time.time()) < 86400 for event in events), tag
    print(f"tensorboard read {sum(counts.values())} values back")


if __name__ == "__main__":
    main(sys.argv[1])
