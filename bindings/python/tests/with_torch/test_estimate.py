"""`tensorheap.estimate` and `tensorheap estimate --model`, on models that are made here."""

import json
import subprocess

import pytest
import tensorheap
import torch
import transformers
from tensorheap._estimate import find_command
from tensorheap._models import Job, Workload
from torch import nn

MIB = 1 << 20
TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = transformers.LlamaConfig(**TEXT, vocab_size=1000, max_position_embeddings=256)


def trainer(loss=lambda y: y.square().mean()):
    with tensorheap.weightless():
        model = nn.Sequential(nn.Linear(1024, 4096, bias=False), nn.Dropout(), nn.Linear(4096, 1024, bias=False))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        loss(model(torch.randn(batch, 1024))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, model


def test_the_peak_is_split_by_what_it_is_for():
    found = tensorheap.estimate(*trainer(), batch=1)
    assert (found.weights_bytes, found.gradients_bytes) == (32 * MIB, 32 * MIB)
    # Two moments, and the square roots that CUDA's default takes all at once.
    assert found.optimizer_bytes == pytest.approx(96 * MIB, abs=64)
    assert found.peak_bytes == found.weights_bytes + found.gradients_bytes + found.optimizer_bytes
    assert (found.fits, found.largest_batch) == (None, None)


@pytest.mark.parametrize("loss", [lambda y: y.square().mean(), lambda y: (y @ y.t()).exp().mean()])
@pytest.mark.parametrize("first", [1, 1 << 17])
def test_the_largest_batch_fits_and_the_next_does_not(loss, first):
    step, model = trainer(loss)
    largest = tensorheap.estimate(step, model, batch=first, gpu="3GiB").largest_batch
    fits = [tensorheap.estimate(lambda n=n: step(n), model, gpu="3GiB").fits for n in (largest, largest + 1)]
    assert largest > 1000 and fits == [True, False]


def test_no_batch_may_fit():
    assert tensorheap.estimate(*trainer(), batch=64, gpu=100 * MIB, allowance=0).largest_batch == 0


def test_cuda_keeps_a_byte_for_dropout_and_no_attention_matrix():
    with tensorheap.weightless():
        model, x = nn.Linear(64, 64), torch.randn(1, 16, 1024, 64)

    def kept(layer, kernels):
        return tensorheap.estimate(lambda: layer(model(x)), model, kernels=kernels).activations_bytes / x.numel()

    assert (kept(nn.Dropout(), "cpu"), kept(nn.Dropout(), "cuda")) == (16, 13)
    attend = lambda q: nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    assert kept(attend, "cuda") < 13 and kept(attend, "cpu") > 128


def test_wrong_arguments_are_named():
    step, model = trainer()
    with pytest.raises(ValueError, match="not a size"):
        tensorheap.estimate(step, model, batch=1, gpu="plenty")
    with pytest.raises(tensorheap.RecordingError, match="weightless"):
        tensorheap.estimate(lambda: None, nn.Linear(2, 2), kernels="cuda")


def of(config, folder, batch=4, **job):
    config.save_pretrained(folder)
    with tensorheap.weightless():
        workload = Workload(Job(model=str(folder), **job))
        inputs = workload.inputs(batch)
    return tensorheap.estimate(lambda: workload.step(inputs), workload.model)


def test_each_choice_changes_what_it_should(tmp_path):
    plain = of(LLAMA, tmp_path, train=True)
    assert of(LLAMA, tmp_path, train=True, checkpointing=True).activations_bytes < 0.8 * plain.activations_bytes
    assert of(LLAMA, tmp_path, train=True, autocast="bf16").activations_bytes < plain.activations_bytes
    for optimizer, copies in {"adamw": 2, "adamw-fused": 2, "momentum": 1, "adafactor": 0, "sgd": 0}.items():
        state = of(LLAMA, tmp_path, train=True, optimizer=optimizer).optimizer_bytes
        assert state / plain.weights_bytes == pytest.approx(copies, abs=0.02)


def test_weights_take_their_bits(tmp_path):
    matrices, rows, others = 2 * (4 * 128 * 128 + 3 * 128 * 256), 2 * (5 * 128 + 2 * 256), 2 * 1000 * 128 + 5 * 128
    sizes = {"bf16": 2 * matrices, "int8": matrices + 4 * rows, "int4": matrices // 2 + matrices // 16}
    for dtype, size in sizes.items():
        assert of(LLAMA, tmp_path, dtype=dtype).weights_bytes == pytest.approx(size + 2 * others, abs=256)
    saved = transformers.LlamaConfig(**LLAMA.to_dict(), quantization_config={"quant_method": "gptq", "bits": 4})
    assert of(saved, tmp_path).weights_bytes == of(LLAMA, tmp_path, dtype="int4").weights_bytes


def test_a_head_that_was_saved_untied_counts(tmp_path):
    config = transformers.T5Config(num_layers=1, vocab_size=1000)
    tied = of(config, tmp_path).weights_bytes
    config.tie_word_embeddings = False
    assert of(config, tmp_path).weights_bytes == tied + 4 * 1000 * config.d_model


@pytest.mark.parametrize("job", [{}, {"dtype": "f16"}, {"train": True}, {"train": True, "autocast": "bf16"}], ids=str)
@pytest.mark.parametrize(
    "config",
    [
        transformers.BertConfig(**TEXT, architectures=["BertModel"]),
        transformers.BertConfig(**TEXT, architectures=["BertForSequenceClassification"], num_labels=1),
        transformers.BertConfig(**TEXT, architectures=["BertForQuestionAnswering"]),
        transformers.RobertaConfig(**TEXT, architectures=["RobertaForTokenClassification"]),
        transformers.BartConfig(encoder_layers=1, decoder_layers=1, architectures=["BartForSequenceClassification"]),
        transformers.T5Config(num_layers=1),
        transformers.MixtralConfig(**TEXT, num_key_value_heads=2, dtype="bfloat16"),
        transformers.Qwen3Config(**TEXT, num_key_value_heads=2),
        transformers.ConvNextConfig(depths=[1, 1, 1, 1], drop_path_rate=0.1),
        transformers.SwinConfig(depths=[2, 1, 1, 1]),
        transformers.Dinov2Config(num_hidden_layers=1, architectures=["Dinov2Model"]),
        transformers.CLIPConfig(text_config=TEXT, vision_config=TEXT, architectures=["CLIPModel"]),
        transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            transformers.ViTConfig(**TEXT, image_size=64),
            transformers.TrOCRConfig(decoder_layers=1, d_model=128, vocab_size=1000),
            architectures=["VisionEncoderDecoderModel"],
        ),
    ],
    ids=lambda config: (config.architectures or [config.model_type])[0],
)
def test_many_kinds_of_model_are_recorded(config, job, tmp_path):
    found = of(config, tmp_path, batch=2, **job)
    assert found.weights_bytes > 0 and found.activations_bytes > 0 and (found.optimizer_bytes > 0) == ("train" in job)


@pytest.mark.parametrize(
    ("config", "job", "words"),
    [
        (LLAMA, {"seq": 257}, "beyond its length of 256"),
        (transformers.RobertaConfig(max_position_embeddings=514), {"seq": 513}, "beyond its length of 512"),
        (LLAMA, {"image_size": 32}, "text model"),
        (LLAMA, {"dtype": "int4", "train": True}, "cannot be trained"),
        (transformers.WhisperConfig(architectures=["WhisperModel"]), {}, "only text and image"),
    ],
)
def test_a_wrong_job_is_named(config, job, words, tmp_path):
    with pytest.raises(tensorheap.RecordingError, match=words):
        of(config, tmp_path, **job)


def command(folder, arguments):
    arguments = [find_command(), "estimate", "--model", *arguments.split()]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=False)


def test_the_command_answers_and_draws(tmp_path):
    expected = of(LLAMA, tmp_path, train=True, autocast="bf16")
    done = command(tmp_path, ". --batch 4 --train --autocast bf16 --gpu 2GiB --json --plot step.svg")
    report = json.loads(done.stdout)
    assert (report["peak_bytes"], report["fits"], report["seq"], done.stderr) == (expected.peak_bytes, True, 256, "")
    assert report["largest_batch"] > 4 and "PyTorch reserves" in (tmp_path / "step.svg").read_text()


def test_a_repositorys_code_is_never_run(tmp_path):
    for name in ("custom", "torch", "tensorheap", "json"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "custom.C"}}))
    done = command(tmp_path, ".")
    assert (done.returncode, done.stderr) == (1, "error: .: it needs its repository's own code, which is never run\n")
    assert not (tmp_path / "ran").exists()
