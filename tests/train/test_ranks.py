"""One trial on several processes, over gloo."""

import signal
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from tiny import save_tiny_model
from training import assert_same_gradients, gradients, random_examples, shaken

from tunestream.config.load import load_study
from tunestream.errors import WorkerLost
from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.sft import Supervised
from tunestream.train.loop import accumulate_gradient
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import in_batches
from tunestream.train.ranks import leader
from tunestream.train.saving import merged_model

DEVICE = "cuda" if torch.cuda.device_count() > 2 else "cpu"


def models(folder, count, shards, method="lora"):
    """One process's, and that of the ranks."""
    train = {"dtype": "float32", "max_length": 128, "method": method}
    study = load_study({"model": folder, "data": "unused.jsonl", "device": DEVICE, "train": train})
    load = partial(Supervised.load_model, facts={}, dtype="float32")
    return load(study), leader.Ranks(load, study.model_copy(update={"gpus_per_trial": count}), shards=shards)


def gradient(task, batch, micro):
    with shaken(task.base, output_layer_rate=0.5 * task.has_summed_loss) as weights:
        loss = accumulate_gradient(task, weights, batch, micro).item()
        return loss, gradients(weights), in_batches(task.base, micro, batch, task.loss)


def assert_same_update(kind, alone, ranks, batch, micro):
    ours, theirs = (gradient(kind(base), batch, micro) for base in (ranks.base, alone))
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    assert_same_gradients(ours[1], theirs[1])
    np.testing.assert_allclose(ours[2], theirs[2], rtol=1e-5)


class InBatch(Supervised):
    """As with in-batch negatives, two passes meet in one loss."""

    def backward(self, batch, weights, micro, scale):
        with self.base.running():
            left, right = (self.base.hidden([e.tokens.ids[:9] for e in side]) for side in (batch, batch[1:]))
            (loss := (left @ right.T).logsumexp(1).mean()).backward()
        return loss.detach()


def test_sharded_over_three_ranks_it_computes_what_one_process_does(tmp_path):
    alone, ranks = models(save_tiny_model(tmp_path, num_hidden_layers=3), 3, shards=True)
    with closing(ranks):
        assert ranks.base.forward.is_packed
        layers = ranks.base.model.model.layers
        held = sum(getattr(w, "_local_tensor", w).numel() for w in layers.parameters())
        assert held < 0.6 * sum(w.numel() for w in layers.parameters())  # One layer of three is whole.
        for count, micro in (
            (7, MicroBatching(9999)),
            (7, MicroBatching(200, True)),
            (2, MicroBatching(999)),
        ):
            assert_same_update(Supervised, alone, ranks, random_examples(count), micro)
        assert_same_update(DirectPreference, alone, ranks, random_examples(5, pairs=True), MicroBatching(400))
        assert_same_update(InBatch, alone, ranks, random_examples(3), MicroBatching(999))
        prompt = torch.arange(5, 15, device=alone.device)[None]
        ours, theirs = (base.model.generate(prompt, max_new_tokens=5) for base in (ranks.base, alone))
        assert ours.equal(theirs)
        with shaken(ranks.base) as ours, shaken(alone) as theirs:
            torch.testing.assert_close(merged_model(ours).state_dict(), merged_model(theirs).state_dict())
        for base in (alone, ranks.base):
            base.train_rows_of([5, 6])
        assert_same_update(Supervised, alone, ranks, random_examples(4), MicroBatching(999))


def test_replicas_train_all_weights_survive_an_error_listen_on_loopback_and_notice_a_hang(model_folder):
    before = psutil.Process().children()
    alone, ranks = models(model_folder, 2, shards=False, method="full")
    with closing(ranks):
        [other] = set(psutil.Process().children()) - set(before)
        batch, micro = random_examples(6), MicroBatching(999)
        for place in (0, -1):  # It fails on this rank, and then on the other.
            bad = random_examples(6)
            bad[place].tokens.ids[3] = 9999
            with pytest.raises(Exception, match="has only 384 embeddings"):
                gradient(Supervised(ranks.base), bad, micro)
            assert_same_update(Supervised, alone, ranks, batch, micro)
        assert {each.laddr.ip for each in other.net_connections("inet")} == {"127.0.0.1"}
        with shaken(ranks.base), ranks.base.running():
            ranks.base.hidden([e.tokens.ids for e in batch])
            other.send_signal(signal.SIGSTOP)
            ranks._links[1].wait_at_most(0.5)
            with pytest.raises(WorkerLost, match="died or hung"):
                ranks.base.hidden([e.tokens.ids for e in batch])
    assert not other.is_running() and not torch.distributed.is_initialized()
