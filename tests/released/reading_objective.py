"""The objective of the study in 0.1.0/tune. A stored study rests on it, so never change what it does."""

import tunestream

STEPS = 20


def tune_on_a_stream(folder, budget, before_segment=lambda trial: None):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "decoder")

    def objective(trial):
        before_segment(trial)
        data = tunestream.stream(folder / "colours.jsonl", tokenizer=tokenizer, epochs=1)
        state = {"read": []}
        steps = trial.steps(data=data, state=state)
        items = iter(data)
        for _ in steps:
            state["read"].append(int(next(items)["input_ids"].sum()))
        trial.record(read=state["read"])
        if trial.stop == trial.total_steps:
            trial.record(left=sum(1 for _ in items))
        return (trial.params["x"] - 0.3) ** 2 + 1 / len(state["read"])

    space = {"x": {"choices": [0.2, 0.5, 0.9], "prior": 0.9}}
    return tunestream.tune(objective, space, steps=STEPS, budget=budget, out=folder / "tune")
