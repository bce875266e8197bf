"""The compiled CPU kernels give what PyTorch gives, and training goes on without them."""

import logging
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tiny import save_tiny_model
from training import assert_same_gradients, gradients, network_for, random_examples, shaken

from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.sft import Supervised
from tunestream.train.attention import Packing
from tunestream.train.fused import find_fused
from tunestream.train.loop import accumulate_gradient
from tunestream.train.microbatch import MicroBatching
from tunestream.train.native import kernels, library
from tunestream.train.prefix_tree import PrefixTree

pytestmark = pytest.mark.skipif(
    not shutil.which("g++") or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="the kernels need g++ and AVX2",
)
load_afresh = library.load.__wrapped__
threads = st.sampled_from([1, 3])


@pytest.fixture(scope="module", params=[8, 16])
def each_width(request):
    """The compiler splits wide vectors, so AVX-512's layout is tested on any processor."""
    built = library.build(("-march=haswell", f"-DLANES={request.param}L"))
    before = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "load", lambda: built)
        yield
    torch.set_num_threads(before)


def matrix(rows, columns, form):
    if form == "transposed":
        return torch.randn(columns, rows).T
    return torch.randn(rows, columns) if form == "plain" else torch.randn(2 * rows, 3 * columns)[1::2, ::3]


forms = st.sampled_from(["plain", "transposed", "strided"])


@pytest.mark.usefixtures("each_width")
@given(
    st.integers(1, 330),
    st.sampled_from([1, 7, 64, 770, 1601]),
    st.integers(1, 150),
    st.sampled_from([0, 1, 19]),
    st.booleans(),
    st.tuples(forms, forms, forms),
    threads,
)
def test_a_product_of_any_shape_and_strides(rows, depth, columns, rank, biased, form, count):
    torch.manual_seed(0)
    torch.set_num_threads(count)
    left, right = matrix(rows, depth, form[0]), matrix(depth, columns, form[1])
    thin, bias = (matrix(rows, rank, form[2]), matrix(rank, columns, form[2])), torch.randn(columns)
    fenced = torch.full((rows + 2, columns), torch.nan)
    kernels.product(fenced[1:-1], left, right, thin if rank else None, bias if biased else None, 0.5)
    expected = 0.5 * (left.double() @ right.double() + thin[0] @ thin[1]) + bias * biased
    torch.testing.assert_close(fenced[1:-1], expected.float(), rtol=1e-5, atol=2e-4)
    assert fenced[[0, -1]].isnan().all()


@pytest.mark.usefixtures("each_width")
@given(st.integers(1, 300), st.sampled_from([1, 16, 133]), st.integers(1, 500), forms, threads)
def test_sums_over_a_vocabulary_of_any_size(tokens, width, words, form, count):
    torch.manual_seed(0)
    torch.set_num_threads(count)
    hidden, weight, shift = matrix(tokens, width, form) / 3, matrix(words, width, form), torch.randn(tokens)
    chances = (hidden.double() @ weight.double().T - shift[:, None]).exp()
    total, weighted, _ = kernels.vocabulary_sums(hidden, shift, weight, weighted=True)
    torch.testing.assert_close(total, chances.sum(1).float(), rtol=3e-5, atol=0)
    means = chances @ weight.double() / chances.sum(1, keepdim=True)
    torch.testing.assert_close(weighted / total[:, None], means.float(), rtol=0, atol=3e-5)
    assert kernels.vocabulary_sums(hidden, shift, weight, weighted=False)[0].equal(total)


@pytest.mark.usefixtures("each_width")
def test_exponentials_underflow_overflow_and_keep_nan():
    hidden = torch.tensor([[-200.0], [0.0], [200.0], [torch.nan], [-torch.inf]])
    total, *_ = kernels.vocabulary_sums(hidden, torch.zeros(5), torch.ones(1, 1), weighted=False)
    torch.testing.assert_close(total, hidden[:, 0].exp(), equal_nan=True)


@pytest.mark.usefixtures("each_width")
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(1, 70)), min_size=1, max_size=4),
    st.sampled_from([4, 32, 40]),
    st.sampled_from([1, 3]),
    st.booleans(),
    threads,
)
def test_attention_and_its_gradients_over_shared_openings(lengths, width, groups, causal, count):
    torch.manual_seed(0)
    torch.set_num_threads(count)
    sequences = [np.int32([*range(shared), *[100 + i] * own]) for i, (shared, own) in enumerate(lengths)]
    layout = PrefixTree(sequences, causal=causal, span_tokens=10_000)
    inputs = [torch.randn(len(layout.ids), heads, width, requires_grad=True) for heads in (2 * groups, 2, 2)]
    ours = kernels.attention(*inputs, Packing(layout, inputs[0].device).pieces, 0.3)
    theirs = F.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in inputs),
        torch.from_numpy(layout.visible(layout.spans[0], None)),
        scale=0.3,
        enable_gqa=True,
    ).transpose(0, 1)
    torch.testing.assert_close(ours, theirs.float(), rtol=0, atol=1e-5)
    slope = torch.randn_like(ours)
    found, expected = (torch.autograd.grad((side * slope).sum(), inputs) for side in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.usefixtures("each_width")
@given(st.integers(1, 70), st.sampled_from([16, 48]), st.sampled_from([1e-3, 1, 200]), forms, threads)
def test_norms_and_gates_and_their_gradients(rows, width, size, form, count):
    torch.manual_seed(0)
    torch.set_num_threads(count)
    x, up, slope = (matrix(rows, width, form)[None] * scale for scale in (size, 1, 1))
    x, up, weight = x.requires_grad_(), up.requires_grad_(), torch.randn(width, requires_grad=True)
    for inputs, ours, theirs in [
        ((x, weight), kernels.rms_norm(x, weight, 1e-5), F.rms_norm(x, [width], weight, 1e-5)),
        ((x, up), kernels.gated(x, up), F.silu(x) * up),
    ]:
        found, expected = ((side, *torch.autograd.grad(side, inputs, slope)) for side in (ours, theirs))
        for a, b in zip(found, expected, strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=2e-5 * b.abs().max().item())


@pytest.mark.parametrize(
    ("architecture", "settings", "kinds"),
    [
        ("llama", {}, {"LlamaMLP", "LlamaRMSNorm"}),
        ("llama", {"hidden_act": "gelu"}, {"LlamaRMSNorm"}),
        ("llama", {"intermediate_size": 40}, {"LlamaRMSNorm"}),
        ("gemma2", {}, set()),
        ("seed_oss", {"residual_dropout": 0.1}, {"SeedOssRMSNorm"}),
    ],
)
def test_only_modules_that_a_kernel_reproduces_are_fused(tmp_path, architecture, settings, kinds):
    model = network_for(save_tiny_model(tmp_path, architecture, **settings)).model
    assert {type(module).__name__ for module in find_fused(model)} == kinds


def test_an_operand_of_another_type_or_size_is_refused():
    out, left = torch.empty(2, 2), torch.ones(2, 3)
    with pytest.raises(TypeError, match="bfloat16"):
        kernels.product(out, left, torch.ones(3, 2).bfloat16(), None, None, 1)
    with pytest.raises(ValueError, match="cannot multiply"):
        kernels.product(out, left, torch.ones(2, 2), None, None, 1)


def test_a_kernel_that_lacks_memory_raises_and_leaves_the_process_alive():
    vast = torch.ones(1, 1).expand(1, 2**52)
    with pytest.raises(MemoryError, match="vocabulary_sums"):
        kernels.vocabulary_sums(vast, torch.zeros(1), vast, weighted=False)


@pytest.mark.parametrize("kind", [Supervised, DirectPreference])
def test_training_has_the_same_gradient_without_the_kernels(model_folder, kind, monkeypatch):
    network, batch = network_for(model_folder), random_examples(5, pairs=kind is DirectPreference)
    assert library.load()
    with shaken(network) as weights:
        loss = accumulate_gradient(kind(network), weights, batch, MicroBatching(300))
        compiled = gradients(weights)
        monkeypatch.setattr(library, "load", lambda: None)
        plain_loss = accumulate_gradient(kind(network), weights, batch, MicroBatching(300))
        assert plain_loss.item() == pytest.approx(loss.item(), rel=1e-5)
        assert_same_gradients(gradients(weights), compiled)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "g++ -fno-such-flag", "'unclosed"])
def test_without_a_compiler_a_warning_names_the_fix(compiler, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    with caplog.at_level(logging.WARNING, "tunestream"):
        assert load_afresh() is None
        assert "Install g++" in caplog.text
        caplog.clear()
        monkeypatch.setenv("TUNESTREAM_KERNELS", "0")
        assert load_afresh() is None and not caplog.text


def test_they_are_compiled_once_and_again_if_the_copy_is_spoiled(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    assert load_afresh()
    (kept,) = tmp_path.glob("first/*/*")
    spoiled = tmp_path / "second" / kept.relative_to(tmp_path / "first")
    spoiled.parent.mkdir(parents=True)
    spoiled.write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert load_afresh()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    assert load_afresh() and spoiled.stat().st_size == kept.stat().st_size


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert load_afresh()
