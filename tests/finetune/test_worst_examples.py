import pytest
from peft import AutoPeftModelForCausalLM
from studies import inspected, plain_loss, small_study
from tiny import colour_rows, write_jsonl

import tunestream

ODD = {"prompt": "Which <b>one</b>?", "completion": "Zqx <i>jjk</i> wvv 9#"}


def run(model_folder, tmp_path, **keys):
    test = str(write_jsonl(tmp_path / "test.jsonl", [*colour_rows(11, seed=1), ODD]))
    train = {"learning_rate": 0.02, "length": "1k tokens"}
    study = small_study(model_folder, tmp_path, budget="1x", test=test, train=train, **keys)
    return study, tunestream.run(study, progress=False)


def test_they_are_those_with_the_highest_loss_under_the_shipped_model(model_folder, tmp_path, capsys):
    study, result = run(model_folder, tmp_path)
    model = AutoPeftModelForCausalLM.from_pretrained(result.path / "best")
    losses = sorted(plain_loss(model, [example]) for example in inspected(study, tmp_path, capsys, "test"))
    worst = result.worst.examples
    assert [example["score"] for example in worst] == pytest.approx(losses[::-1][:8], rel=1e-4)
    assert ODD["prompt"] in worst[0]["prompt"] and worst[0]["reference"] == ODD["completion"]
    assert result.worst.split == "test" and worst[0]["answer"] is not None
    section = (result.path / "report.html").read_text().partition('id="worst"')[2].partition("</section>")[0]
    assert section.count("<article>") == 8 and "Zqx &lt;i&gt;jjk" in section


def is_plain(answer, reference):
    return "<" not in reference


def test_under_a_metric_of_right_and_wrong_only_the_wrong_ones_are_listed(model_folder, tmp_path):
    _, result = run(model_folder, tmp_path, metric={"name": is_plain, "max_new_tokens": 2})
    assert [(found["reference"], found["score"]) for found in result.worst.examples] == [
        (ODD["completion"], 0)
    ]
