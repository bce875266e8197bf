"""Checkpoints that move between machines."""

import torch

from tunestream.store import checkpoint


def test_a_checkpoint_from_a_gpu_loads_where_there_is_none(monkeypatch):
    trained, fresh = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    with monkeypatch.context() as patched:
        patched.setattr(torch.serialization, "location_tag", lambda _: "cuda:63")
        saved = checkpoint.save({"model": trained}, None, 1, plain=False, folder=None)
    assert b"cuda:63" in saved.content
    checkpoint.load(saved, {"model": fresh}, plain=False)
    assert torch.equal(fresh.weight, trained.weight)
