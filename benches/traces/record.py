"""Records what PyTorch's CPU allocator is asked for, as an allocation trace: `record.py NAME > cpu_NAME.csv`.

Needs torch, torchvision and transformers. Weights are random, and the inputs' sizes are seeded.
"""

import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
import transformers
from torch.profiler import profile, record_function

Step = Callable[[], object]


def training(model: Any, loss: Callable[[], Any]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def tokens(rows: int, shortest: int, longest: int) -> Any:
    return torch.randint(1000, (rows, random.randint(shortest, longest)))


def bert_train_varlen() -> tuple[Step, int]:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=4, intermediate_size=1536)
    model = transformers.BertForSequenceClassification(config)
    return training(model, lambda: model(tokens(16, 24, 256), labels=torch.randint(2, (16,))).loss), 12


def lstm_train_varlen() -> tuple[Step, int]:
    model = torch.nn.ModuleList(
        [torch.nn.Embedding(10_000, 512), torch.nn.LSTM(512, 512, 2, batch_first=True), torch.nn.Linear(512, 10_000)]
    )

    def loss() -> Any:
        batch = tokens(32, 16, 96)
        logits = model[2](model[1](model[0](batch))[0])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten())

    return training(model, loss), 12


def resnet50_infer_varbatch() -> tuple[Step, int]:
    model = torchvision.models.resnet50().eval()
    return torch.inference_mode()(lambda: model(torch.randn(random.randint(1, 24), 3, 224, 224))), 12


def events(nodes: list[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        yield from events(node.children)


def main() -> None:
    builders = (bert_train_varlen, lstm_train_varlen, resnet50_infer_varbatch)
    build = {builder.__name__: builder for builder in builders}[sys.argv[1]]
    random.seed(0)
    with profile(profile_memory=True) as recording:
        step, count = build()
        for _ in range(count):
            with record_function("step"):
                step()

    print("event,id,bytes,stream")
    live: dict[int, int] = {}
    made = 0
    tree = recording.profiler.kineto_results.experimental_event_tree()
    for event in sorted(events(tree), key=lambda event: event.start_time_ns):
        size = getattr(event.extra_fields, "alloc_size", 0)
        if event.name == "step":
            print("step,,,")
        elif size > 0:
            print(f"alloc,{made},{size},0")
            live[event.extra_fields.ptr] = made
            made += 1
        elif size < 0:
            print(f"free,{live.pop(event.extra_fields.ptr)},,0")


if __name__ == "__main__":
    main()
