"""The recorder against PyTorch's profiler on real CPU tensors: it is right, or it says what it cannot record."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import accumulate

import pytest
import tensorheap
import torch
from tensorheap._estimate import find_command
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)
PLACES = {"real": nullcontext, "weightless": tensorheap.weightless, "meta": lambda: torch.device("meta")}
CASES = {}


def case(**refusals):
    """For each kind of tensor that the step cannot be recorded on, the words that the error must have."""
    return lambda make: CASES.setdefault(make.__name__, (make, refusals))


def mlp():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))


@case()
def plain_step():
    model, x = mlp(), torch.randn(2048, 256)
    return model, lambda: model(x).square().sum().backward()


@case()
def inference_mode():
    model, x, labels = nn.Linear(256, 4096), torch.randn(1024, 256), torch.randint(4096, (1024,))
    return model, torch.inference_mode()(lambda: F.cross_entropy(model(x), labels))


@case()
def product_of_strided_operands_in_inference_mode():
    q, k = torch.randn(8, 128, 8, 256), torch.randn(8, 128, 8, 256)
    return nn.Identity(), torch.inference_mode()(lambda: q.transpose(1, 2) @ k.permute(0, 2, 3, 1))


@case(meta="autocast on meta")
def autocast():
    model, x = mlp(), torch.randn(2048, 256)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).square().sum()
        loss.backward()

    return model, step


@case(meta="reads the values")
def hugging_face():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=4000, bos_token_id=0, eos_token_id=0)
    model, tokens = GPT2LMHeadModel(config), torch.randint(4000, (4, 128))
    return model, lambda: model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss.backward()


@case(weightless="TransformerEncoderLayer", meta="TransformerEncoderLayer")
def encoder_layer_in_eval():
    model, x = nn.TransformerEncoderLayer(128, 8, 2048, batch_first=True).eval(), torch.randn(4, 256, 128)
    return model, torch.no_grad()(lambda: model(x))


@case()
def copied_layers_with_adamw():
    layer = nn.TransformerEncoderLayer(128, 8, 512, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(8, 512, 128)
    nn.init.trunc_normal_(layer.linear1.weight)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    return model, lambda: (model(x).square().mean().backward(), optimizer.step(), optimizer.zero_grad())


@case()
def converted_model_with_attention_in_inference_mode():
    model, x = nn.Linear(64, 64).double(), torch.randn(8, 8, 1024, 64).double()
    return model, torch.inference_mode()(lambda: F.scaled_dot_product_attention(model(x), x, x, is_causal=True))


@case()
def checkpointed_blocks():
    model, x = nn.Sequential(*(mlp() for _ in range(4))), torch.randn(1024, 256)
    half = lambda blocks, x: checkpoint(blocks, x, use_reentrant=False)
    return model, lambda: half(model[2:], half(model[:2], x)).sum().backward()


@case(weightless="LSTM", meta="LSTM")
def lstm():
    model, x = nn.LSTM(128, 256, 2), torch.randn(64, 32, 128)
    return model, lambda: model(x)[0].square().sum().backward()


@case()
def storage_resized_to_nothing_and_back():
    device = torch.empty(0).device

    def step():
        gathered = torch.ones(1 << 20, device=device)
        gathered.untyped_storage().resize_(0)
        other = torch.ones(1 << 20, device=device)
        gathered.untyped_storage().resize_(2 << 20)
        return other

    return nn.Identity(), step


@case()
def views_and_resizes():
    x = torch.randn(512, 1024)

    def step():
        out = x.new_empty(0)
        torch.add(x, x, out=out)
        left, right = out.t().contiguous().chunk(2)
        kept = left.mul_(right)[::2]
        out.set_(x)
        return kept + 1

    return nn.Identity(), step


@case(real="flex_attention", weightless="flex_attention", meta=None)
def flex():
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(2, 4, 256, 32)
    return nn.Identity(), lambda: flex_attention(q, q, q)


@case(weightless=None, meta=None)
def sparse_csr():
    matrix, x = torch.eye(1024).to_sparse_csr(), torch.randn(1024, 1024)
    return nn.Identity(), lambda: matrix @ x


@case(weightless="sparse", meta="sparse")
def sparse_gradients():
    model, tokens = nn.Embedding(50_000, 256, sparse=True), torch.randint(50_000, (4096,))
    return model, lambda: torch.autograd.grad(model(tokens).square().sum(), model.weight)


@case(weightless=None, meta=None)
def jagged():
    model = nn.Linear(256, 1024)
    x = torch.nested.nested_tensor([torch.randn(300, 256), torch.randn(700, 256)], layout=torch.jagged)
    return model, torch.no_grad()(lambda: model(x).relu())


@case()
def four_and_eight_bits():
    device = torch.empty(0).device
    dtypes = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint4, torch.int8)
    return nn.Identity(), lambda: [torch.empty(1 << 20, dtype=dtype, device=device) for dtype in dtypes]


@case(weightless="_local_scalar_dense", meta="_local_scalar_dense")
def a_count_that_weightless_values_went_into():
    model, x, count = mlp(), torch.randn(64, 256), torch.tensor(0)
    return model, lambda: torch.ones(int(count.add_((model(x) > 0).sum())) // 10_000 + (1 << 20))


def true_peak(make):
    make()[1]()  # The first call may fill caches.
    _, step = make()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def recorded_peak(path):
    """Beyond the bytes from before the step, as the profiler's is."""
    report = json.loads(subprocess.check_output([find_command(), "estimate", path, "--json", "--changes"]))
    first = next(change for change in report["changes"] if change["op"] != "argument")
    return report["peak_bytes"] - (first["live_bytes"] - first["change_bytes"])


# With None for its words, PyTorch itself cannot make the case on such tensors.
@pytest.mark.parametrize(
    ("name", "place"), [(name, place) for name in CASES for place in PLACES if CASES[name][1].get(place, "") is not None]
)
def test_a_step_is_recorded_rightly_or_refused_by_name(name, place, tmp_path):
    make, refusals = CASES[name]
    with PLACES[place]():
        model, step = make()
    refusal = pytest.raises(tensorheap.RecordingError, match=refusals[place]) if place in refusals else nullcontext()
    with refusal, tensorheap.record(path := tmp_path / "step.jsonl", model):
        step()
    if place in refusals:
        assert not path.exists()
    elif place == "real":
        assert recorded_peak(path) == pytest.approx(true_peak(make), rel=0.001)
    else:
        # Only real tensors show oneDNN's scratch, which depends on the processor. It is 1.3 MiB of the autocast case.
        with torch.backends.mkldnn.flags(enabled=False):
            assert recorded_peak(path) == pytest.approx(true_peak(make), rel=0.05)


def test_what_pytorch_would_quietly_leave_out_is_refused(tmp_path):
    with tensorheap.weightless():
        model, x = mlp(), torch.randn(8, 256)
    steps = {
        "compiled function": lambda: torch.compile(lambda: model(x), backend="eager")(),
        "another thread": lambda: ThreadPoolExecutor(1).submit(model, x).result(),
    }
    if not torch.cuda.is_available():
        steps["CUDA's autocast"] = lambda: torch.autocast("cuda")(model)(x)
    for words, step in steps.items():
        with pytest.raises(tensorheap.RecordingError, match=words), tensorheap.record(tmp_path / "step.jsonl", model):
            step()


def test_recording_leaves_pytorch_as_it_was(tmp_path):
    def behaviour():
        with torch.autocast("cpu"):
            result = F.dropout(torch.ones(4, requires_grad=True)).bfloat16().softmax(0)
        return result.dtype, "resize_" in vars(torch.UntypedStorage) and torch.UntypedStorage.resize_

    before = behaviour()
    with tensorheap.weightless():
        model = mlp()
    with pytest.raises(RuntimeError, match="reduction dim"), tensorheap.record(tmp_path / "x", model, kernels="cuda"):
        model(torch.randn(8, 7))
    assert behaviour() == before
