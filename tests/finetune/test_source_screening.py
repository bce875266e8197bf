import random

import numpy as np
import pytest
from studies import small_study
from tiny import colour_rows, write_jsonl

import tunestream
from tunestream.finetune.source_screening import unlike_sources


def drops(**means):
    rng = np.random.default_rng(0)
    return {name: rng.normal(mean, 0.1, 24) for name, mean in means.items()}


def test_a_source_is_set_aside_only_if_it_gains_far_less_and_beyond_chance():
    assert unlike_sources(drops(best=1.0, near=0.7, far=0.3, harmed=-0.5)) == ["far", "harmed"]
    assert unlike_sources(drops(a=0.04, b=0.0, c=0.01)) == []
    assert unlike_sources(drops(a=1.0) | {"rare": np.zeros(2)}) == []
    assert unlike_sources(drops(a=1.0, b=0.0, diverged=np.nan)) == []


@pytest.fixture
def study(model_folder, tmp_path):
    rng = random.Random(0)
    digits = [{"prompt": "Count.", "completion": str(rng.randrange(10**12))} for _ in range(100)]
    files = {"colours": colour_rows(100), "digits": digits, "held": colour_rows(20, seed=1)}
    *data, validation = (str(write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in files.items())
    keys = {"data": data, "validation": validation, "train": {"length": "6k tokens", "learning_rate": 1e-2}}
    return small_study(model_folder, tmp_path / "study", **keys)


def test_the_mixture_without_an_unlike_source_is_tried_and_paid_for(study):
    result = tunestream.run(study | {"budget": "1x"}, progress=False)
    assert result.steps_spent == 100
    result = tunestream.run(study, progress=False)
    assert result.trials[1].params["mixture"] == {"colours": 1, "digits": 0}
    assert result.best.params["mixture"]["colours"] > 0.8 and result.steps_spent <= 280
    assert tunestream.run(study, progress=False).steps_spent == result.steps_spent
