"""Ordinary Python programs, which know nothing of allocators. Each yields once it is set up, then each step's result."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


def resnet() -> Iterator[Any]:
    """ResNet-50 classifies batches of 1 to 16 images."""
    import torch
    from transformers import AutoModelForImageClassification

    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    yield
    while True:
        with torch.inference_mode():
            yield model(torch.randn(random.randint(1, 16), 3, 224, 224)).logits


def gpt2() -> Iterator[Any]:
    """GPT-2 trains with AdamW on two sequences of 32 to 128 tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    yield
    while True:
        tokens = torch.randint(model.config.vocab_size, (2, random.randint(32, 128)))
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def bert() -> Iterator[Any]:
    """BERT-base encodes batches of 1 to 8 sequences of 32 to 192 tokens."""
    import torch
    from transformers import AutoModel

    torch.manual_seed(0)
    model = AutoModel.from_pretrained("google-bert/bert-base-uncased")
    yield
    while True:
        tokens = torch.randint(model.config.vocab_size, (random.randint(1, 8), random.randint(32, 192)))
        with torch.inference_mode():
            yield model(tokens).pooler_output


def onnx() -> Iterator[Any]:
    """ONNX Runtime embeds batches of 8 to 32 sequences of 64 to 256 tokens with MiniLM."""
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession

    generator = np.random.default_rng(0)
    session = InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    yield
    while True:
        tokens = generator.integers(30_000, size=(random.randint(8, 32), random.randint(64, 256)))
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        yield session.run(None, inputs)[0].mean(axis=1)


def pandas() -> Iterator[Any]:
    """numpy standardises a table of 1 to 3 million rows, and pandas joins, filters, sorts and groups it."""
    import pandas as pd

    generator = np.random.default_rng(0)
    shops = pd.DataFrame({"shop": np.arange(10_000), "region": generator.integers(50, size=10_000)})

    def summarise(rows: int) -> Any:
        values = generator.random((rows, 8))
        values = np.tanh((values - values.mean(axis=0)) / values.std(axis=0))
        sales = pd.DataFrame(values, columns=list("abcdefgh")).assign(shop=generator.integers(10_000, size=rows))
        sales = sales.merge(shops, on="shop").assign(margin=lambda table: table.a * table.b - table.c)
        return sales[sales.margin > 0].sort_values("margin").groupby("region").mean()

    yield
    while True:
        yield summarise(random.randint(1_000_000, 3_000_000))


def loader() -> Iterator[Any]:
    """A DataLoader forks two workers for each epoch, which crop, resize and normalise 192 images."""
    import torch
    from torch.nn.functional import conv2d, interpolate

    torch.manual_seed(0)
    images = [torch.randint(256, (3, random.randint(300, 900), 800), dtype=torch.uint8) for _ in range(192)]
    filters = torch.randn(16, 3, 7, 7)

    def collate(batch: list[Any]) -> Any:
        crops = (image[None, :, 20:-20, 20:-20].float().div(255).sub(0.45).div(0.22) for image in batch)
        return torch.cat([interpolate(crop, (224, 224), mode="bilinear") for crop in crops])

    batches = torch.utils.data.DataLoader(
        images, batch_size=32, shuffle=True, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    yield
    while True:
        yield torch.stack([conv2d(batch, filters, stride=2).relu().mean() for batch in batches])


PROGRAMS: dict[str, Callable[[], Iterator[Any]]] = {
    program.__name__: program for program in (resnet, gpt2, bert, onnx, pandas, loader)
}
