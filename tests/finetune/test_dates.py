from datetime import datetime

import pytest
from studies import small_study
from tiny import CHATML

import tunestream
from tunestream.finetune import context


def test_a_template_that_writes_the_date_gives_the_same_tokens_on_a_later_day(
    model_folder, tmp_path, monkeypatch
):
    class Earlier(datetime):
        @classmethod
        def now(cls):
            return cls(1999, 5, 1)

    template = "{{ strftime_now('%d %B %Y') }}" + CHATML
    studies = [
        small_study(model_folder, tmp_path / name, chat_template=template, budget="1x") for name in "ab"
    ]
    with monkeypatch.context() as patch:
        patch.setattr(context, "datetime", Earlier)
        began = tunestream.run(studies[0], progress=False)
    later = tunestream.run(studies[0] | {"budget": "2x"}, progress=False)
    assert (
        later.base.test
        == began.base.test
        != pytest.approx(tunestream.run(studies[1], progress=False).base.test)
    )
