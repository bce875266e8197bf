"""Where a library would choose for us on a GPU: kernels, cuDNN and TF32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import save_tiny_model
from torch.overrides import TorchFunctionMode
from training import random_examples

from tunestream.config.load import load_study
from tunestream.errors import InputError
from tunestream.tasks.language.model import LanguageModel
from tunestream.train import precision, varlen
from tunestream.train.prefix_tree import PrefixTree

KERNELS = """
import torch
from types import SimpleNamespace

class Training(torch.nn.Module):
    def forward(self, x):
        return type(self).forward(self, x)

class Inference(torch.nn.Module):
    has_backward = False

    def forward(self, x):
        return type(self).forward(self, x).detach()

layers = SimpleNamespace(Training=Training, Inference=Inference)
"""


def study_of(folder, **settings):
    return load_study({"model": folder, "data": "unused.jsonl", "device": "cpu"} | settings)


def test_hub_kernels_keep_their_backward_pass_in_eval_mode_and_leave_blocks_alone(
    model_folder, tmp_path, monkeypatch
):
    import kernels
    from transformers.integrations import hub_kernels
    from transformers.models.llama.modeling_llama import LlamaMLP

    (build := tmp_path / "build/torch-cpu").mkdir(parents=True)
    (build / "__init__.py").write_text(KERNELS)
    (build / "metadata.json").write_text(
        '{"name": "local", "id": "_local", "version": 1, "license": "MIT", "python-depends": [], '
        '"backend": {"type": "cpu"}}'
    )
    by_mode = {
        getattr(kernels.Mode, name.upper()): kernels.LocalLayerRepository(tmp_path, layer_name=name)
        for name in ("Training", "Inference")
    }
    monkeypatch.setattr(LlamaMLP, "kernel_layer_name", "Block", raising=False)
    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda: None)
    mapping = {name: {"cpu": by_mode} for name in ("RMSNorm", "Block")}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        base = LanguageModel(study_of(model_folder, hub_kernels=True))
        for dropout in (True, False):
            with base.running(dropout=dropout):
                pass
            assert base.model.model.norm.forward.__qualname__ == "Training.forward"
            assert base.model.model.layers[0].mlp.forward.__qualname__ == "LlamaMLP.forward"


def test_hub_kernels_without_their_package_are_refused_with_the_fix(model_folder, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)
    with pytest.raises(InputError, match=r"hub_kernels: .*pip install kernels"):
        LanguageModel(study_of(model_folder, hub_kernels=True))


def test_an_encoder_asks_for_a_window_that_hides_nothing_and_so_not_for_cudnn(monkeypatch):
    tree = PrefixTree([np.arange(200), np.arange(9)], causal=False, span_tokens=256)
    windows, x = [], torch.zeros(209, 1, 8)
    monkeypatch.setattr(varlen, "varlen_attn", lambda *_, window_size, **__: windows.extend(window_size) or x)
    varlen.Sequences.of(tree, torch.device("cpu")).attend(x, x, x, 1.0, None)
    assert min(windows) >= 199


class EmulatedTF32(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), named=None):
        is_on = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if is_on and function is F.linear and arguments[0].dtype == torch.float32:
            arguments = (*(x.half().float() for x in arguments[:2]), *arguments[2:])
        return function(*arguments, **named or {})


@pytest.mark.parametrize(("spread", "chosen"), [(0.02, "bfloat16"), (0.5, "tf32"), (1.0, "float32")])
def test_tf32_is_for_a_model_that_bears_it_and_not_16_bits(tmp_path, monkeypatch, spread, chosen):
    study = study_of(save_tiny_model(tmp_path, initializer_range=spread, num_hidden_layers=20))
    monkeypatch.setattr(precision, "half_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(precision, "has_tf32", lambda _: True)
    with EmulatedTF32():
        sequences = [example.tokens.ids for example in random_examples(4)]
        assert precision.choose_dtype(study, torch.device("cpu"), sequences) == chosen


@pytest.mark.parametrize(("dtype", "inside"), [("auto", "tf32"), ("float32", "ieee")])
def test_tf32_is_on_only_inside_a_pass_and_the_users_setting_lives_on(
    model_folder, monkeypatch, dtype, inside
):
    matmul = torch.backends.cuda.matmul
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    base = LanguageModel(study_of(model_folder, train={"dtype": dtype}), "tf32")
    with base.running():
        assert (base.dtype, matmul.fp32_precision) == (torch.float32, inside)
    assert matmul.fp32_precision == "ieee"
    torch.backends.fp32_precision = "tf32"
    assert matmul.fp32_precision == "tf32"
