from itertools import count

import pytest
from datasets import Dataset, interleave_datasets
from torchdata.stateful_dataloader import StatefulDataLoader

from tunestream import InputError
from tunestream.workers.execution import execute
from tunestream.workers.messages import Job


def rows(size=7):
    return Dataset.from_dict({"n": range(size)}).to_iterable_dataset(num_shards=2)


def endless(stream, steps):
    passes = (row for _ in count() for row in stream)
    return (row for _, row in zip(steps, passes, strict=False))


def in_batches(stream, steps):
    return (batch for _, batch in zip(steps, stream.iter(3), strict=False))


def an_epoch_a_step(stream, steps):
    for step in steps:
        stream.set_epoch(step)
        yield from stream


def a_pass_a_step(stream, steps):
    return (row for _ in steps for row in stream)


def counting_epochs(stream, steps):
    return (row for _, row in zip(steps, an_epoch_a_step(stream, count()), strict=False))


def read(make, loop, stops):
    seen, saved = [], None

    def objective(trial):
        stream = make()
        seen.extend(map(str, loop(stream, trial.steps(stream=stream))))
        return 0

    for stop in stops:
        outcome = execute(objective, Job(0, {}, 0, stop, 20, saved), lambda event: None)
        assert outcome.value == 0, outcome.cause
        saved = outcome.checkpoint
    return seen


@pytest.mark.parametrize(
    ("make", "loop"),
    [
        (rows, endless),
        (lambda: rows().map(lambda batch: batch, batched=True, batch_size=3), endless),
        (lambda: rows().filter(lambda row: row["n"] != 3).repeat(None), endless),
        (lambda: rows().batch(2).with_format("torch"), endless),
        (lambda: interleave_datasets([rows(), rows(4)], [0.7, 0.3], seed=0), endless),
        (lambda: StatefulDataLoader(rows(), batch_size=2), endless),
        (lambda: rows(90), in_batches),
        (lambda: rows(90).map(lambda row: row), in_batches),
        (lambda: rows().shuffle(seed=0, buffer_size=4), an_epoch_a_step),
    ],
)
def test_a_plain_stream_resumes_exactly(make, loop):
    assert read(make, loop, [1, 3, 7, 8, 12, 20]) == read(make, loop, [20])


@pytest.mark.parametrize(
    ("make", "loop", "reason"),
    [
        (lambda: rows().shuffle(seed=0, buffer_size=4).map(lambda row: row), endless, "buffer"),
        (lambda: StatefulDataLoader(rows().shuffle(seed=0), batch_size=2), endless, "buffer"),
        (rows, counting_epochs, "set_epoch"),
        (rows, a_pass_a_step, "new pass"),
    ],
)
def test_one_that_cannot_is_refused_with_the_reason(make, loop, reason):
    with pytest.raises(InputError, match=reason):
        read(make, loop, [4, 20])
