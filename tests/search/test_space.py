import json
import re
from functools import partial

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from tunestream.errors import InputError
from tunestream.search.distributions import to_optuna
from tunestream.search.space import Space

EVERY_KIND = {
    "rate": {"low": 1e-5, "high": 1e-2, "log": True, "prior": 3e-4},
    "decay": {"low": 0.999, "high": 0.9999},
    "layers": {"low": 1, "high": 4},
    "units": {"low": 1, "high": 1000, "log": True},
    "dropout": {"low": 0, "high": 0.35, "step": 0.1},
    "width": [256, 64, 128],
    "size": {"choices": ["small", "medium", "large"], "ordered": True},
    "shape": [(64,), (64, 64), None],
    "activation": [np.tanh, lambda x: x, lambda x: -x, partial(max, 0)],
    "nesterov": {"choices": [True, False], "when": {"momentum": [0.5, 0.9]}},
    "momentum": {"choices": [0, 0.5, 0.9], "when": {"optimizer": "sgd"}},
    "optimizer": ["sgd", "adam"],
    "data": {"mixture": ["a", "b", "c"]},
    "epochs": 3,
}


def draw(entries, count=300):
    space = Space.parse(entries)
    points = space.spread(np.random.default_rng(0).random((count, space.width)))
    return [space.decode(point) for point in points]


def drawn_values(entry):
    return [params["x"] for params in draw({"x": entry})]


@pytest.mark.parametrize(
    ("entry", "values"),
    [
        ({"low": 1, "high": 4}, [1, 2, 3, 4]),
        ({"low": 2, "high": 9, "step": 3}, [2, 5, 8]),
        ({"low": 1, "high": 4, "log": True}, [1, 2, 3, 4]),
        ({"low": -0.3, "high": 0.35, "step": 0.1}, [-0.3, -0.2, -0.1, 0.0, 0.1, 0.2, 0.3]),
        ({"low": 5, "high": 5}, [5]),
        (range(3), [0, 1, 2]),
        (np.array([4, 2, 4]), [2, 4]),
        (IntDistribution(0, 4, step=2), [0, 2, 4]),
        (FloatDistribution(0, 1, step=0.5), [0.0, 0.5, 1.0]),
        (CategoricalDistribution(["a", "b"]), ["a", "b"]),
        ("text", ["text"]),
    ],
)
def test_draws_cover_exactly_the_allowed_values_in_their_own_type(entry, values):
    assert repr(sorted(set(drawn_values(entry)))) == repr(values)


def test_a_log_scale_gives_each_decade_the_same_share():
    values = drawn_values({"low": "1e-6", "high": 1e-2, "log": True})
    assert np.histogram(np.log10(values), [-6, -5, -4, -3, -2])[0] == pytest.approx([75] * 4, abs=25)


def test_a_narrow_range_keeps_enough_digits():
    assert len(set(drawn_values({"low": 0.999, "high": 0.9991}))) > 290


@pytest.mark.parametrize("count", [2, 20])
def test_shares_sum_to_one_and_every_source_can_go_to_zero(count):
    shares = np.array([list(v.values()) for v in drawn_values({"mixture": list(map(str, range(count)))})])
    assert shares.sum(1) == pytest.approx(1, abs=1e-12)
    assert (shares.min(0) == 0).all()


def test_a_parameter_exists_only_where_its_conditions_hold():
    for params in draw(EVERY_KIND):
        assert ("momentum" in params) == (params["optimizer"] == "sgd")
        assert ("nesterov" in params) == (params.get("momentum", 0) > 0)


def test_configurations_survive_json_and_the_unit_cube():
    space = Space.parse(EVERY_KIND)
    stored = Space.parse(json.loads(json.dumps(space.describe())))
    assert stored.describe() == space.describe()
    for params in draw(EVERY_KIND, 60):
        data = json.loads(json.dumps(space.to_json(params)))
        assert space.from_json(data) == params == space.decode(space.encode(params))
        assert (stored.encode(stored.from_json(data)) == space.encode(params)).all()


def test_the_description_holds_no_memory_address():
    assert "0x" not in json.dumps(Space.parse({"x": [object(), partial(draw, 1)]}).describe())


def test_optuna_accepts_every_configuration():
    space, study = Space.parse(EVERY_KIND), optuna.create_study()
    for params in draw(EVERY_KIND, 30):
        values, distributions = to_optuna(space, params)
        study.add_trial(optuna.create_trial(params=values, distributions=distributions, value=0))
        assert study.trials[-1].params["data.b"] == params["data"]["b"]


def test_there_is_a_default_only_where_every_parameter_that_applies_has_a_prior():
    entries = {
        "clip": {"choices": [None, 1.0], "prior": None},
        "data": {"mixture": ["a", "b"], "prior": {"a": 3, "b": 1}},
        "scale": {"low": 0.0, "high": 1.0, "when": {"clip": 1}},
        "epochs": 3,
    }
    assert Space.parse(entries).default() == {"clip": None, "data": {"a": 0.75, "b": 0.25}, "epochs": 3}
    assert Space.parse(entries | {"width": [1, 2]}).default() is None


def test_completing_a_configuration_meets_the_conditions_of_what_was_given():
    params = Space.parse(EVERY_KIND).complete({"nesterov": False})
    assert [params[name] for name in ("nesterov", "momentum", "optimizer", "rate")] == [
        False,
        0.5,
        "sgd",
        3e-4,
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"low": 2, "high": 1}, "low (2) is above high (1)"),
        ({"low": 0, "high": 1.0, "log": True}, "a log scale can't start at 0"),
        ({"low": 0, "hihg": 1}, 'Did you mean "high"?'),
        ({"choice": [1]}, 'Did you mean "choices"?'),
        ({"low": 0}, '"high" is missing'),
        ({"low": 0, "high": float("inf")}, "Give a finite number"),
        ({"low": 0, "high": 1, "log": "yes"}, "Give true or false"),
        ({"low": 0, "high": 1, "step": 0}, "Give a step above 0"),
        ({"low": 0, "high": 1, "step": 2}, "wider than the range"),
        ({"low": 0, "high": 1, "prior": 0.5}, "write the bound as 1.0"),
        ({"low": 0.0, "high": 1.0, "prior": 2}, "bad prior: 2 is not a number from 0.0 to 1.0"),
        ({"choices": [1, 2], "prior": True}, "True is not among [1, 2]"),
        ([], "at least one value"),
        ((0.1, 0.9), "can be read in several ways"),
        ({"mixture": ["a"]}, "two or more sources"),
        ({"mixture": ["a", "b"], "prior": {"c": 1}}, 'there is no source "c"'),
        ({"mixture": ["a", "b"], "prior": {"a": 0}}, "every share is 0"),
        ({"mixture": ["a", "b"], "prior": {"a": -1}}, "0 or more"),
        ({"choices": [1, 2], "when": {"knd": "a"}}, 'Did you mean "kind"?'),
        ({"choices": [1, 2], "when": {"kind": "c"}}, "'c' is not among"),
        ({"choices": [1, 2], "when": {"real": 0.5}}, "needs choices or a step"),
        ({"choices": [1, 2], "when": {"x": 1}}, "depend on each other"),
    ],
)
def test_a_faulty_entry_is_refused_by_name(entry, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        Space.parse({"x": entry, "kind": ["a", "b"], "real": {"low": 0.0, "high": 1.0}})
    assert re.match("x: |.* x > x", str(caught.value))


@pytest.mark.parametrize(
    ("params", "message"),
    [({"rat": 1e-3}, 'Did you mean "rate"?'), ({"rate": 1}, "rate: 1 is not"), ([1], "is no configuration")],
)
def test_a_configuration_outside_the_space_is_refused(params, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Space.parse(EVERY_KIND).check(params)
