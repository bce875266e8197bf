from dataclasses import replace

import pytest

from tunestream.config.hyperparameters import Scale
from tunestream.config.load import load_study
from tunestream.config.overrides import apply_overrides, parse_override
from tunestream.errors import InputError
from tunestream.finetune.space import space_for
from tunestream.search.space import Space

SHARES, SIZES = {"a": 0.5, "b": 0.5}, {"a": 300, "b": 100}


def space(scale=None, **keys):
    study = load_study({"model": "m", "data": ["a.csv", "b.csv"]} | keys)
    return space_for(study, replace(scale or Scale(), method=study.train.method), SHARES, SIZES).describe()


def test_each_method_and_task_has_its_own_default_rate_which_follows_the_models_width():
    def rate(*scale, **keys):
        return space(*scale, **keys)["learning_rate"]["prior"]

    assert (rate(), rate(train={"method": "full"}), rate(task="dpo")) == (3e-4, 3e-5, 3e-5)
    assert rate(Scale(width=128)) > rate() > rate(Scale(width=8192))


def test_a_model_with_larger_weights_gets_a_higher_rate():
    usual, large = (space(Scale(weight_rms=rms))["learning_rate"]["prior"] for rms in (0.02, 0.15))
    assert large > 2 * usual


def test_a_short_run_takes_smaller_batches_and_less_momentum():
    entries = [space(Scale(examples=count)) for count in (40, 500, 10**6)]
    assert [entry["batch_size"]["prior"] for entry in entries] == [2, 4, 8]
    assert [entry["adam_beta1"]["prior"] for entry in entries] == [0.5, 0.6, 0.9]


def test_the_default_rank_falls_where_memory_is_short():
    assert [space(Scale(affordable_rank=rank))["lora_rank"]["prior"] for rank in (3, 40, 500)] == [16, 32, 64]


def test_only_the_rate_the_output_layer_and_the_mixture_are_searched_unasked():
    def searched(**keys):
        return [name for name, dimension in Space.parse(space(**keys)).dimensions.items() if dimension.width]

    assert searched() == ["learning_rate", "output_layer_rate", "mixture"]
    assert searched(search={"warmup": {"high": 0.1}}) == [
        "learning_rate",
        "warmup",
        "output_layer_rate",
        "mixture",
    ]


def test_a_default_entry_gives_way_to_the_users_values():
    entries = space(**{"try": [{"learning_rate": 0.5, "lora_rank": 8, "optimizer": "muon"}]})
    assert entries["learning_rate"]["high"] == 0.5 and entries["lora_rank"]["choices"] == [8, 64]
    assert entries["optimizer"]["choices"] == ["adamw", "muon"]
    rate = space(search={"learning_rate": {"low": 0.01}})["learning_rate"]
    assert (rate["low"], rate["high"], rate["log"]) == (0.01, 0.1, True)


def test_search_overrides_the_default_space_and_the_default_stays_inside_it():
    entries = space(
        search={"lora_rank": [2, 8], "learning_rate": {"high": 1e-4}, "schedule": ["cosine", "constant"]}
    )
    assert entries["learning_rate"] == {"low": 3e-5, "high": 1e-4, "log": True, "prior": 1e-4}
    default = Space.parse(entries).default()
    assert (default["lora_rank"], default["schedule"], default["batch_size"]) == (8, "constant", 8)


@pytest.mark.parametrize(
    ("argument", "changed"),
    [
        ("search.learning_rate={low: 1e-5, high: 1e-2}", {"low": 1e-5, "high": 1e-2}),
        (
            "search.learning_rate={low: 1e-5, high: 1e-2, log: false}",
            {"low": 1e-5, "high": 1e-2, "log": False},
        ),
        ("search.learning_rate.low=1e-5", {"low": 1e-5}),
        ("search.learning_rate.high=1e-2", {"high": 1e-2}),
        ("search.learning_rate.prior=1e-3", {"prior": 1e-3}),
        ("search.learning_rate.log=false", {"log": False}),
    ],
)
def test_every_key_that_is_not_given_stays_the_defaults(argument, changed):
    default = space()
    assert default["learning_rate"] == {"low": 3e-5, "high": 3e-3, "log": True, "prior": 3e-4}
    entries = space(**apply_overrides({}, dict([parse_override(argument)])))
    assert entries == default | {"learning_rate": default["learning_rate"] | changed}


def test_tunables_keep_their_own_types():
    parsed = Space.parse(
        space(search={"weight_decay": {"low": 0, "high": 1}, "batch_size": {"low": 1.0, "high": 3.0}})
    )
    assert parsed.dimensions["weight_decay"].values is None
    assert list(parsed.dimensions["batch_size"].values) == [1, 2, 3]


def test_a_value_under_train_is_fixed():
    assert space(train={"lora_rank": 3})["lora_rank"]["choices"] == [3]
    assert space(train={"mixture": {"b": 2}})["mixture"]["choices"] == [{"a": 0, "b": 1}]


def test_with_mixture_true_the_weights_are_the_prior_and_proportional_shares_are_tried():
    data = [{"path": "a.csv", "weight": 1}, {"path": "b.csv", "weight": 1}]
    assert space(data=data)["mixture"]["choices"] == [SHARES]
    searched = space(data=data, search={"mixture": True})["mixture"]
    assert (searched["prior"], searched["also"]) == (SHARES, [{"a": 0.75, "b": 0.25}])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"search": {"lora_rank": [0, 8]}}, "search.lora_rank: got 0"),
        ({"search": {"warmup": {"low": 0, "high": 100}}}, "search.warmup: got 100"),
        ({"search": {"learning_rate": {"low": 1, "high": 0.1}}}, "search.learning_rate: low .* Swap"),
        ({"search": {"lora_alpha": {"high": 64}}}, '"low" is missing'),
        ({"search": {"schedule": ["step"]}}, "'linear', 'cosine' or 'constant'"),
        ({"search": {"beta": [0.1]}}, "task=dpo"),
        ({"train": {"method": "full", "lora_rank": 8}}, "train.lora_rank has no effect"),
        ({"train": {"lora_rank": 8}, "search": {"lora_rank": [4]}}, "fixed under train and searched"),
        ({"train": {"mixture": {"c": 1}}}, 'called "c"'),
    ],
)
def test_an_impossible_space_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        space(**keys)
