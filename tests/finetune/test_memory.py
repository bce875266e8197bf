"""A study where memory is short."""

import pytest
import torch
from studies import small_study

import tunestream
from tunestream.tasks.language import generation
from tunestream.tasks.sft import Supervised
from tunestream.train import device


def test_a_plan_with_no_room_for_one_example_is_refused(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "free_memory", lambda _: 100_000)
    with pytest.raises(tunestream.InputError, match=r"more than a worker has.\nUse train.method=lora"):
        tunestream.run(small_study(model_folder, tmp_path, train={"method": "full"}), progress=False)


def test_running_out_in_generation_leaves_trainings_micro_batch(model_folder, tmp_path, monkeypatch):
    generate, backward, faults, sizes = generation.continuations, Supervised.backward, [1], set()

    def failing_once(*arguments):
        if faults and faults.pop():
            raise torch.OutOfMemoryError
        return generate(*arguments)

    def noting(self, batch, weights, micro, scale):
        sizes.add(micro.tokens)
        return backward(self, batch, weights, micro, scale)

    monkeypatch.setattr(generation, "continuations", failing_once)
    monkeypatch.setattr(Supervised, "backward", noting)
    result = tunestream.run(small_study(model_folder, tmp_path, budget="1x", metric="chrf"), progress=False)
    assert not faults and sizes == {result.setup.micro_batch_tokens}
