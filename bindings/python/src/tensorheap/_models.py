"""A step of a transformers model, from its configuration alone: the Python half of `tensorheap estimate --model`."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import initialization

from ._errors import RecordingError

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
QUANTIZED_BITS = {"int8": 8, "fp8": 8, "int4": 4}
# Each has a float32 scale, as in bitsandbytes. With 8 bits, each row has one.
WEIGHTS_PER_4_BIT_BLOCK = 64
DEFAULT_SEQUENCE = 512
DEFAULT_IMAGE_SIZE = 224

OPTIMIZERS: dict[str, Callable[[Iterable[Tensor]], torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "adafactor": torch.optim.Adafactor,
    "momentum": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "sgd": torch.optim.SGD,
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """The command's options of the same names."""

    model: str
    seq: int | None = None
    image_size: int | None = None
    train: bool = False
    dtype: str | None = None
    autocast: str | None = None
    optimizer: str = "adamw"
    checkpointing: bool = False


def configuration(name: str) -> Any:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise RecordingError("the folder has no config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            raise RecordingError("it needs its repository's own code, which is never run") from error
        if isinstance(error, OSError) and not Path(name).exists():
            advice = "if it is private or gated, log in, or name a folder that holds its config.json"
            raise RecordingError(f"it is no folder, and the hub gave no such model; {advice}") from error
        raise RecordingError(cause.partition(". ")[0]) from error
    # These could name a kernel on the hub, which is code.
    config._attn_implementation = config._experts_implementation = None
    return config


def architecture(config: Any) -> Any:
    for name in config.architectures or []:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if getattr(config, "auto_map", None):
        raise RecordingError("it needs its repository's own code, which is never run")
    for task in ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", "FOR_IMAGE_CLASSIFICATION_", ""):
        if found := getattr(transformers, f"MODEL_{task}MAPPING").get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise RecordingError(f"transformers has no model for a {type(config).__name__}")


def vision_part(config: Any) -> Any:
    return getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config


def tie_weights(model: Any, name: str) -> None:
    """T5's class ties its head even where the file says not to, as in Flan-T5. Loading the weights would untie it."""
    model.tie_weights()
    saved, _ = transformers.PreTrainedConfig.get_config_dict(name)
    is_overruled = saved.get("tie_word_embeddings") is False and getattr(model.config, "tie_word_embeddings", False)
    if is_overruled and (head := model.get_output_embeddings()) is not None:
        head.weight = nn.Parameter(torch.empty_like(head.weight))


def saved_dtype(config: Any) -> str:
    """The one that transformers would load it in."""
    if scheme := getattr(config, "quantization_config", None):
        method = scheme.get("quant_method")
        bits = scheme.get("bits") or (4 if scheme.get("load_in_4bit") else 8 if scheme.get("load_in_8bit") else None)
        if dtype := {4: "int4", 8: "int8", "mxfp4": "int4", "fp8": "fp8"}.get(bits or method):
            return dtype
        raise RecordingError(f"its quantization, {method}, is unknown here; give the nearest --dtype")
    return next((name for name, dtype in FLOATS.items() if dtype == config.dtype), "f32")


class Packed(nn.Module):  # type: ignore[misc, unused-ignore]
    """A weight that is kept in few bits, and is unpacked for each use."""

    def __init__(self, weight: Tensor, bits: int) -> None:
        super().__init__()
        self.shape, self.dtype, self.bits = weight.shape, weight.dtype, bits

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        count = weight.numel()
        scales = -(-count // WEIGHTS_PER_4_BIT_BLOCK) if self.bits == 4 else count // weight.size(-1)
        return weight.new_empty(-(-count * self.bits // 8), dtype=torch.uint8), torch.empty(scales)

    def forward(self, packed: Tensor, scales: Tensor) -> Tensor:
        return packed.new_empty(self.shape, dtype=self.dtype)


def quantize(model: Any, bits: int) -> None:
    """Packs the matrices. Embeddings, the head that may be tied to them, norms and biases stay as they are."""
    model.requires_grad_(False)
    head = model.get_output_embeddings()
    for module in [*model.modules()]:
        for name, weight in [*module.named_parameters(recurse=False)]:
            if weight.dim() >= 2 and module is not head and not isinstance(module, nn.Embedding):
                parametrize.register_parametrization(module, name, Packed(weight, bits), unsafe=True)


def never_overflowing(x: Tensor, isfinite: Callable[[Tensor], Tensor] = torch.isfinite) -> Tensor:
    """Some layers, such as BART's, ask whether their values are finite. This takes that memory, and says yes."""
    isfinite(x)
    return torch.tensor(True).expand(x.shape)


class Workload:
    """A model and its step. Its tensors are weightless if it is made within `weightless()`."""

    def __init__(self, job: Job) -> None:
        config = configuration(job.model)
        self.job, self.dtype = job, job.dtype or saved_dtype(config)
        if job.train and self.dtype in QUANTIZED_BITS:
            raise RecordingError(f"{self.dtype} weights cannot be trained; leave out --train, or give --dtype bf16")
        kind = architecture(config)
        if kind.main_input_name not in ("input_ids", "pixel_values"):
            raise RecordingError(f"{kind.__name__} reads {kind.main_input_name}; only text and image models are known")
        self.takes = inspect.signature(kind.forward).parameters
        reads_tokens = kind.main_input_name == "input_ids"
        # A captioner writes text about an image. CLIP and its kin score the one against the other.
        self.seq = self.sequence(config) if reads_tokens or "decoder_input_ids" in self.takes else None
        is_contrastive = {"pixel_values", "input_ids", "return_loss"} <= self.takes.keys()
        self.image_size = self.image(config) if not reads_tokens or is_contrastive else None
        if job.seq and not self.seq:
            raise RecordingError("it is an image model, which takes --image-size and not --seq")
        if job.image_size and not self.image_size:
            raise RecordingError("it is run as a text model, which takes --seq and not --image-size")

        with initialization.no_init_weights():  # type: ignore[no-untyped-call, unused-ignore]
            self.model = kind._from_config(config, dtype=FLOATS.get(self.dtype, torch.bfloat16))
        tie_weights(self.model, job.model)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        if self.dtype in QUANTIZED_BITS:
            quantize(self.model, QUANTIZED_BITS[self.dtype])
        self.model.train(job.train)
        if job.checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.optimizer = OPTIMIZERS[job.optimizer](self.model.parameters()) if job.train else None

    def sequence(self, config: Any) -> int:
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        if not isinstance(limit, int) or limit <= 0:
            return self.job.seq or DEFAULT_SEQUENCE
        # Their positions start after the padding's.
        if "roberta" in config.model_type or config.model_type in ("camembert", "mpnet", "longformer"):
            limit -= config.pad_token_id + 1
        if self.job.seq and self.job.seq > limit:
            raise RecordingError(f"--seq {self.job.seq} is beyond its length of {limit} tokens")
        return self.job.seq or min(limit, DEFAULT_SEQUENCE)

    def image(self, config: Any) -> int:
        vision = vision_part(config)
        # The second place is timm's.
        saved = getattr(vision, "image_size", None) or getattr(vision, "pretrained_cfg", {}).get("input_size", [])[1:]
        size = self.job.image_size or saved or DEFAULT_IMAGE_SIZE
        return int(size if isinstance(size, int) else size[0])

    def inputs(self, batch: int) -> dict[str, Tensor]:
        config, name = self.model.config, type(self.model).__name__
        per_sample = torch.zeros(batch, dtype=torch.long)
        inputs: dict[str, Tensor] = {}
        if self.seq:
            # Ones are padding to some models, and zeros to others. A text to classify ends in its end token.
            tokens = torch.full((batch, self.seq), 3)
            if config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
                tokens[:, -1] = end
            if "input_ids" in self.takes:
                inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.image_size:
            shape = [batch, getattr(vision_part(config), "num_channels", 3), self.image_size, self.image_size]
            inputs["pixel_values"] = torch.zeros(shape, dtype=self.model.dtype)

        if name.endswith(("ForSequenceClassification", "ForImageClassification")):
            is_regression = config.num_labels == 1 or config.problem_type not in (None, "single_label_classification")
            targets = {"labels": torch.zeros(batch, config.num_labels) if is_regression else per_sample}
        elif "start_positions" in self.takes:
            targets = {"start_positions": per_sample, "end_positions": per_sample}
        elif self.seq and "labels" in self.takes:
            targets = {"labels": torch.zeros_like(tokens) if name.endswith("ForTokenClassification") else tokens}
        else:
            targets = {}
        # A decoder needs a text of its own, and is scored against it.
        if "decoder_input_ids" in self.takes:
            return inputs | targets | {"decoder_input_ids": tokens}
        return inputs | targets if self.job.train else inputs

    def start_optimizer(self) -> None:
        """Makes the state that every step but the first begins with."""
        if self.optimizer:
            for weight in self.model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            self.optimizer.step()
            self.optimizer.zero_grad()

    def step(self, inputs: dict[str, Tensor]) -> None:
        autocast = torch.autocast("cpu", FLOATS[self.job.autocast or "bf16"], enabled=bool(self.job.autocast))
        with patch("torch.isfinite", never_overflowing):
            with torch.inference_mode(not self.optimizer), autocast:
                result = self.model(**inputs)[0]
            if self.optimizer:
                # A model without a head has no loss.
                (result.mean() if result.dim() else result).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
