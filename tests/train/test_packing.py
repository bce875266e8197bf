"""Packs, shared openings and micro-batches change the cost and nothing else."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import save_tiny_model
from training import DEVICES, assert_same_gradients, gradients, network_for, random_examples, shaken

from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.language.lm_head import LMHead
from tunestream.tasks.sft import Supervised
from tunestream.train.device import tuned_cpu
from tunestream.train.loop import accumulate_gradient
from tunestream.train.microbatch import MicroBatching
from tunestream.train.native import library
from tunestream.train.prefix_tree import PrefixTree

# Long runs of few tokens: sequences that open alike, repeat each other or are each other's beginnings.
sequence_lists = st.lists(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 9])), min_size=1, max_size=4).map(
        lambda runs: np.concatenate([np.full(count, token, np.int32) for token, count in runs])
    ),
    min_size=1,
    max_size=6,
)


@given(sequence_lists, st.sampled_from([1, 12, 100]), st.booleans())
def test_each_token_sees_exactly_its_own_sequence(sequences, span_tokens, causal):
    layout = PrefixTree(sequences, causal=causal, span_tokens=span_tokens)
    starts = np.cumsum([0, *(span.size for span in layout.spans)])
    sees = np.zeros((len(layout.ids),) * 2, bool)
    for index, span in enumerate(layout.spans):
        keys = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in (*span.ancestors, index)])
        sees[starts[index] : starts[index + 1], keys] = layout.visible(span, None)
    every = layout.places([np.arange(len(ids)) for ids in sequences])
    for ids, places in zip(
        sequences, np.split(every, np.cumsum([len(ids) for ids in sequences])), strict=False
    ):
        assert layout.ids[places].tolist() == ids.tolist()
        assert layout.positions[places].tolist() == list(range(len(ids)))
        for position, place in enumerate(places):
            assert set(np.flatnonzero(sees[place])) == set(places[: position + 1] if causal else places)


def test_a_shared_opening_is_laid_out_once():
    opening = np.arange(20, dtype=np.int32)
    layout = PrefixTree([np.append(opening, end) for end in (50, 51, 52)], causal=True, span_tokens=96)
    assert layout.ids.tolist() == [*range(20), 50, 51, 52]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "gpt2", "lfm2"])
def test_examples_in_a_pack_do_not_see_each_other(tmp_path, architecture, device):
    # LFM2's convolutions run across a pack, whatever the positions say.
    mixed = {"layer_types": ["conv", "full_attention"]} if architecture == "lfm2" else {}
    network = network_for(
        save_tiny_model(tmp_path, architecture, initializer_range=0.2, **mixed), device=device
    )
    assert network.forward.is_packed == (architecture != "lfm2")
    sequences = [example.tokens for example in random_examples(6)]
    with torch.no_grad(), network.running():
        together = network.log_probabilities(sequences)
        alone = torch.cat([network.log_probabilities([tokens]) for tokens in sequences])
    torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [Supervised, DirectPreference])
@pytest.mark.parametrize(
    "micro", [MicroBatching(1), MicroBatching(250), MicroBatching(250, checkpointing=True)]
)
def test_the_gradient_does_not_depend_on_the_micro_batches(model_folder, kind, micro):
    network, batch = network_for(model_folder), random_examples(7, pairs=kind is DirectPreference)
    with shaken(network) as weights:
        whole_loss = accumulate_gradient(kind(network), weights, batch, MicroBatching(10_000))
        whole = gradients(weights)
        assert accumulate_gradient(kind(network), weights, batch, micro) == pytest.approx(
            whole_loss.item(), rel=1e-5
        )
        assert_same_gradients(gradients(weights), whole)


@given(st.integers(1, 30), st.integers(1, 400), st.booleans())
def test_micro_batches_hold_each_example_once_and_keep_to_the_limit(count, limit, packed):
    examples = random_examples(count, seed=limit)
    parts = MicroBatching(limit).cut(examples, packed=packed)
    assert sorted(index for part in parts for index in part) == list(range(count))
    for part in parts:
        lengths = [len(examples[index]) for index in part]
        assert len(part) == 1 or (sum(lengths) if packed else len(part) * max(lengths)) <= limit


@pytest.mark.parametrize("size", [2, 200])
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("compiled", [True, False])
def test_the_head_is_exact_for_a_large_odd_vocabulary_and_large_logits(compiled, frozen, size, monkeypatch):
    if not compiled:
        monkeypatch.setattr(library, "load", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    linear = torch.nn.Linear(16, 5003, bias=False).requires_grad_(not frozen)
    hidden, targets = (size * torch.randn(300, 16)).requires_grad_(), torch.randint(5003, (300,))
    head, exact = LMHead(linear, 1.0, None), linear(hidden).double().log_softmax(1)
    ours, theirs = head.log_probabilities(hidden, targets), exact.gather(1, targets[:, None])[:, 0]
    torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-3)
    inputs = [hidden] if frozen else [hidden, linear.weight]
    for a, b in zip(*(torch.autograd.grad(side.sum(), inputs) for side in (ours, theirs)), strict=True):
        torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-3 * float(b.abs().max()))
    with torch.no_grad():
        assert head.most_likely(hidden).equal(exact.argmax(1))


def test_denormals_are_flushed_on_every_thread_while_training_and_not_after():
    threads, tiny = torch.get_num_threads(), torch.full((1_000_000,), 1e-30)
    torch.set_num_threads(2)
    try:
        assert (tiny * 1e-10).all()
        with tuned_cpu():
            flushed = tiny * 1e-10
        assert not flushed.any()
        assert (tiny * 1e-10).all()
    finally:
        torch.set_num_threads(threads)


def test_in_bfloat16_a_confident_token_has_the_log_probability_that_transformers_gives():
    torch.manual_seed(0)
    linear, targets = (
        torch.nn.Linear(64, 3000, bias=False).bfloat16().requires_grad_(False),
        torch.arange(200),
    )
    hidden = linear.weight[targets] * 90
    ours = LMHead(linear, 1.0, None).log_probabilities(hidden, targets)
    torch.testing.assert_close(ours, linear(hidden).float().log_softmax(1).diagonal(), rtol=0, atol=1e-4)


def test_an_adapter_takes_float32_input_on_a_bfloat16_layer_as_cudas_autocast_hands_it_on(model_folder):
    with shaken(network_for(model_folder, dtype="bfloat16")) as weights:
        layer, x = next(iter(weights.adapters.values())).layer, torch.randn(3, 32)
        assert layer(x).equal(layer(x.bfloat16()))


def test_a_shared_opening_has_a_span_of_its_own_so_that_no_span_looks_through_other_examples():
    layout = PrefixTree([example.tokens.ids for example in random_examples(40)], causal=True, span_tokens=256)
    assert layout.spans[0].size == 10 and all(span.ancestors == (0,) for span in layout.spans[1:])


def test_a_padded_batch_is_cut_by_length_where_that_saves_more_than_a_pass_costs():
    examples = [range(length) for length in (10, 400, 12, 380, 11, 100)]
    assert MicroBatching(4096, pass_tokens=64).cut(examples, packed=False) == [[1, 3], [5], [2, 4, 0]]
    assert MicroBatching(4096, pass_tokens=2000).cut(examples, packed=False) == [[1, 3, 5, 2, 4, 0]]
