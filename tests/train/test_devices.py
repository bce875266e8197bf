"""What differs on a GPU, as far as a CPU can show it, and on the GPU itself where there is one."""

import contextlib
import gc
import json

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from studies import small_study
from tiny import colour_rows, save_multimodal_model, save_tiny_model, write_jsonl
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from training import DEVICES, assert_same_gradients, gradients, network_for, random_examples, save, shaken
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    dynamic_module_utils,
)

import tunestream
from tunestream.cli import main
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.load import load_study
from tunestream.config.scoring import Metric
from tunestream.errors import InputError
from tunestream.finetune import search
from tunestream.tasks.classify import Classification
from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.language.model import LanguageModel
from tunestream.tasks.sft import Supervised
from tunestream.train import precision, varlen
from tunestream.train.device import choose_device, same_draws_on_mps
from tunestream.train.loop import accumulate_gradient
from tunestream.train.memory import Footprint, saved_bytes
from tunestream.train.microbatch import MicroBatching
from tunestream.train.native import library
from tunestream.train.outputs import Outputs
from tunestream.train.prefix_tree import PrefixTree
from tunestream.train.quantisation import preload_bitsandbytes
from tunestream.train.scores import HeldOut
from tunestream.train.weights import Weights

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 256}


def flash_attention_as_documented(query, key, value, queries, keys, *_, scale, window_size, enable_gqa=False):
    """It runs on CUDA alone. Masks are aligned at the end of each sequence."""
    outputs = []
    for i in range(len(queries) - 1):
        q, k, v = query[queries[i] : queries[i + 1]], key[keys[i] : keys[i + 1]], value[keys[i] : keys[i + 1]]
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        left, right = (len(k) if reach < 0 else reach for reach in window_size)
        mask, heads = (behind <= left) & (-behind <= right), (x.transpose(0, 1) for x in (q, k, v))
        outputs.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("opening", [0, 10])
@pytest.mark.parametrize("settings", [{}, {"sliding_window": 8}], ids=["whole", "window"])
def test_one_call_for_the_whole_pack_equals_a_call_for_each_span(
    tmp_path, monkeypatch, settings, opening, device
):
    folder = save_tiny_model(tmp_path, "mistral", initializer_range=0.1, **settings)
    monkeypatch.setattr(library, "load", lambda: None)
    network = network_for(folder, device=device, dtype="float32" if device == "cpu" else "bfloat16")
    if device == "cpu":
        monkeypatch.setattr(varlen, "varlen_attn", flash_attention_as_documented)
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("FlashAttention needs Ampere or later")
    examples, found = random_examples(5, opening=opening), []
    for whole in (True, False):
        monkeypatch.setattr(varlen, "serves", lambda *_, whole=whole: whole)
        with shaken(network) as weights:
            accumulate_gradient(Supervised(network), weights, examples, MicroBatching(1000))
            found.append(gradients(weights))
    assert_same_gradients(*found, tolerance=1e-4 if device == "cpu" else 0.05)


def test_this_torch_takes_the_call_for_a_whole_pack():
    tree = PrefixTree([e.tokens.ids for e in random_examples(3)], causal=True, span_tokens=256)
    sequences = varlen.Sequences.of(tree, torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        query, key = (torch.empty(len(tree.ids), heads, 8, dtype=torch.bfloat16) for heads in (4, 2))
        assert sequences.attend(query, key, key, 1.0, 8).shape == query.shape


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_in_bfloat16_an_untrained_model_prefers_neither_answer(tmp_path, method, device):
    folder = save_tiny_model(tmp_path, initializer_range=0.3)
    network, pairs = (
        network_for(folder, task="dpo", method=method, dtype="bfloat16", device=device),
        random_examples(6, pairs=True),
    )
    task = DirectPreference(network)
    with Weights(network, Hyperparameters(learning_rate=1e-3, beta=1.0), seed=0) as weights:
        losses = [accumulate_gradient(task, weights, pairs, MicroBatching(n)).item() for n in (300, 2000)]
    assert losses == pytest.approx([np.log(2)] * 2, abs=1e-5)


def test_the_reference_of_one_model_does_not_serve_another(tmp_path):
    pairs = random_examples(2, pairs=True)
    for spread in (0.1, 0.3):
        network = network_for(save_tiny_model(tmp_path / str(spread), initializer_range=spread), task="dpo")
        task = DirectPreference(network, folder=tmp_path)
        with Weights(network, Hyperparameters(learning_rate=1e-3), seed=0) as weights:
            outputs = Outputs(network, HeldOut({"rows": pairs}, {}), MicroBatching(1000), weights)
            assert task.score(outputs, Metric(name="preference_accuracy")).by_example() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_short_convolution_is_not_packed_even_where_it_leaks_less_than_rounding(tmp_path, dtype):
    folder = save_tiny_model(tmp_path, "lfm2", layer_types=["full_attention", "conv"], conv_L_cache=2)
    assert not network_for(folder, dtype=dtype).forward.is_packed


def test_a_deep_model_is_packed_although_two_kernels_round_differently(tmp_path, monkeypatch):
    def in_float32(query, key, value, *others, **named):
        exact = flash_attention_as_documented(query.float(), key.float(), value.float(), *others, **named)
        return exact.to(value.dtype)

    monkeypatch.setattr(varlen, "serves", lambda *_: True)
    monkeypatch.setattr(varlen, "varlen_attn", in_float32)
    # Each layer has the gain of one of Llama 3.1 8B's with random weights.
    folder = save_tiny_model(tmp_path, num_hidden_layers=32, initializer_range=0.02 * (4096 / 32) ** 0.5)
    assert network_for(folder, dtype="bfloat16").forward.is_packed


def test_no_kernel_from_the_hub_is_swapped_in_unasked(model_folder):
    assert network_for(model_folder).model.use_kernels is False


def test_a_gpu_that_this_torch_cannot_use_is_passed_over_with_advice(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type != "cuda" and "cu126" in caplog.text
    with pytest.raises(InputError, match="cu126"):
        choose_device("cuda")


@pytest.mark.parametrize(("spread", "chosen"), [(0.02, "bfloat16"), (1.0, "float32")])
def test_the_probe_keeps_a_fragile_model_in_float32_and_the_study_keeps_its_type(
    tmp_path, monkeypatch, spread, chosen
):
    model = save_tiny_model(tmp_path / "base", initializer_range=spread, num_hidden_layers=6)
    study = small_study(model, tmp_path, budget="1x")
    with monkeypatch.context() as patch:
        patch.setattr(precision, "half_dtype", lambda _: torch.bfloat16)
        assert tunestream.run(study, progress=False).setup.dtype == chosen
    result = tunestream.run(study | {"budget": "2x"}, progress=False)
    assert result.setup.dtype == chosen
    assert load_study(result.path / "best/study.yaml").train.dtype in (chosen, "auto" * (chosen == "float32"))


def test_a_model_that_overflows_in_float16_is_refused_with_a_type_that_works(tmp_path):
    folder = save_tiny_model(tmp_path / "base")
    weights = load_file(folder / "model.safetensors")
    weights |= {name: 2000 * weight for name, weight in weights.items() if "mlp" in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    study = small_study(folder, tmp_path, budget="1x", train={"length": "300 tokens", "dtype": "float16"})
    with pytest.raises(InputError, match=r"train\.dtype=bfloat16"):
        tunestream.run(study, progress=False)
    study["train"]["dtype"] = "bfloat16"
    assert tunestream.run(study, progress=False).verdict


def test_the_driver_holds_no_model_while_workers_train(model_folder, tmp_path, monkeypatch):
    drive, held = search.drive, []

    def watched(objective, *others):
        held.extend(o for o in gc.get_objects() if type(o) is LanguageModel and o.fingerprint == fingerprint)
        drive(objective, *others)

    folder = save_tiny_model(tmp_path / "base", initializer_range=0.0123)
    fingerprint = network_for(folder).fingerprint
    monkeypatch.setattr(search, "drive", watched)
    assert tunestream.run(small_study(folder, tmp_path, budget="1x", workers=2), progress=False).verdict
    assert not held


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_next"])
def test_the_activations_of_experts_and_linear_attention_are_not_underestimated(tmp_path, architecture):
    linear = {"num_experts": 4, "num_experts_per_tok": 2, "layer_types": ["linear_attention"] * 2}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "moe_intermediate_size": 64}
    network = network_for(
        save_tiny_model(tmp_path, architecture, **EXPERTS if architecture == "mixtral" else linear)
    )
    kept = saved_bytes(network, 512) / 512
    assert kept <= Footprint.of(network, rank=1, copies=3).per_token(False) <= 2 * kept


def test_qlora_leaves_fused_experts_whole(tmp_path):
    base = network_for(save_tiny_model(tmp_path, "mixtral", hidden_size=64, **EXPERTS), method="qlora")
    assert {w.dtype for name, w in base.model.named_parameters() if "experts" in name} == {torch.float32}


def save_quantised(tmp_path, tokenizer, bits, spared=None):
    preload_bitsandbytes()
    whole = save_tiny_model(tmp_path / "whole", hidden_size=64, num_key_value_heads=4)
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=spared)
    model = AutoModelForCausalLM.from_pretrained(whole, quantization_config=settings, device_map={"": "cpu"})
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    return folder


@pytest.mark.parametrize(("bits", "method"), [(4, "lora"), (8, "qlora")])
def test_a_quantised_checkpoint_is_adapted_scored_and_merged_and_refused_under_full(
    tmp_path, tokenizer, capsys, bits, method
):
    folder = save_quantised(tmp_path, tokenizer, bits)
    with pytest.raises(InputError, match=r"train\.method=qlora"):
        network_for(folder, method="full")
    test, train = write_jsonl(tmp_path / "test.jsonl", colour_rows(4, seed=9)), {"method": method}
    study = small_study(folder, tmp_path, budget="1x", test=test, train=train | {"length": "300 tokens"})
    result = tunestream.run(study, progress=False)
    assert main(["eval", str(result.path), "--data", str(test), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["loss"] == pytest.approx(result.best.test, rel=1e-3)
    assert main(["export", str(result.path), "--merge"]) == 0
    merged = AutoModelForCausalLM.from_pretrained(result.path / "merged")
    assert all(weight.is_floating_point() for weight in merged.parameters())


def test_the_adapter_of_a_quantised_multimodal_checkpoint_is_saved_and_read_again(tmp_path, tokenizer):
    preload_bitsandbytes()
    whole, settings = (
        save_multimodal_model(tmp_path / "whole", "gemma3"),
        BitsAndBytesConfig(load_in_4bit=True),
    )
    model = AutoModelForImageTextToText.from_pretrained(whole, quantization_config=settings, device_map="cpu")
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    with shaken(network_for(tmp_path / "base")) as weights:
        save(Supervised, weights, tokenizer, tmp_path / "saved")
    assert network_for(tmp_path / "saved").given.adapters.keys() == weights.adapters.keys()


def test_mxfp4_is_unpacked_for_training_and_other_formats_are_refused(tmp_path):
    folder = save_tiny_model(tmp_path, "gpt_oss", head_dim=8, num_local_experts=2, num_experts_per_tok=2)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name, weight in weights.items() if weight.dim() == 3]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    def stored_as(method):
        return edit_config(folder, quantization_config={"quant_method": method})

    network = network_for(stored_as("mxfp4"))
    with shaken(network) as adapters:
        accumulate_gradient(Supervised(network), adapters, random_examples(2), MicroBatching(1000))
        assert all(grad.isfinite().all() and grad.any() for grad in gradients(adapters).values())
    result = tunestream.run(
        small_study(folder, tmp_path, budget="1x", train={"length": "300 tokens"}), progress=False
    )
    assert main(["export", str(result.path), "--merge"]) == 0
    code, loaded = (result.path / "best/README.md").read_text().split("```python")[1].split("```")[0], {}
    with contextlib.chdir(result.path / "best"):
        exec(code, loaded)
    merged, ids = AutoModelForCausalLM.from_pretrained(result.path / "merged"), torch.arange(5, 30)[None]
    assert "Mxfp4Config(dequantize=True)" in code
    adapted = loaded["model"].float()  # transformers 5.17 unpacks the experts to bfloat16, whatever is asked.
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)
    with pytest.raises(InputError, match=r"train\.method=lora"):
        network_for(folder, method="qlora")
    with pytest.raises(InputError, match="unquantised model"):
        network_for(stored_as("awq"))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_checkpoint_takes_a_classifiers_new_head(tmp_path, tokenizer, bits):
    # A published checkpoint lists the layers to spare, and `score` is not among them.
    folder, labels = save_quantised(tmp_path, tokenizer, bits, ["lm_head"]), ["red", "green"]
    network, examples = network_for(folder, labels), random_examples(3, labels=labels)
    with shaken(network) as weights:
        accumulate_gradient(Classification(network), weights, examples, MicroBatching(1000))
        assert gradients(weights)["score.weight"].any()
        with torch.no_grad(), network.running():
            expected = network.logits([examples[0].tokens.ids])
        save(Classification, weights, type(tokenizer).from_pretrained(folder), tmp_path / "out")
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    found = saved(torch.tensor(examples[0].tokens.ids[None]).long()).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


def test_a_kernel_that_config_json_names_is_not_fetched(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path / "base", "mixtral", **EXPERTS)
    edit_config(folder, attn_implementation="flash_attention_2", experts_implementation="sonicmoe")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(precision, "half_dtype", lambda _: torch.bfloat16)
    study = small_study(folder, tmp_path, budget="1x", train={"length": "300 tokens"})
    assert main(["export", str(tunestream.run(study, progress=False).path), "--merge"]) == 0
    assert network_for(folder).model.config._attn_implementation == "sdpa"


def test_bitsandbytes_fetches_no_kernel_on_a_new_mac(monkeypatch):
    preload_bitsandbytes()
    import kernels
    from bitsandbytes.backends.mps import ops

    monkeypatch.setattr(ops, "_kernel_load_failed", False)
    monkeypatch.setattr(kernels, "get_kernel", lambda *_, **__: "downloaded")
    preload_bitsandbytes()
    assert ops._get_kernel() is None


def test_the_probe_takes_a_model_whose_own_code_offers_no_bare_model(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path / "base")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(precision, "half_dtype", lambda _: torch.bfloat16)
    study = load_study({"model": folder, "data": "unused.jsonl", "trust_remote_code": True})
    sequences = [example.tokens.ids for example in random_examples(2)]
    assert precision.choose_dtype(study, torch.device("cpu"), sequences) == "bfloat16"


def test_checkpointing_on_mps_repeats_the_dropout_masks(monkeypatch):
    # The CPU's generator stands for that of MPS, which PyTorch doesn't rewind.
    monkeypatch.setattr(torch.mps, "get_rng_state", torch.get_rng_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", torch.set_rng_state)
    x = torch.ones(100, requires_grad=True)
    options = {"use_reentrant": False, "preserve_rng_state": False, "context_fn": same_draws_on_mps}
    dropped = checkpoint(F.dropout, x, **options)
    torch.rand(1)
    latest = torch.get_rng_state()
    dropped.sum().backward()
    assert x.grad.equal(dropped) and torch.get_rng_state().equal(latest)
