"""A thinking model is trained on the prompt that it is served with."""

from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from encoding import Outcome, assistant, call, result, system, tool, user, with_template
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tunestream.config.source import Source
from tunestream.text import remarks
from tunestream.text.tokenising import Encoder

END = "<|im_end|>"
REAL = Path(find_spec("trl").origin).parent / "chat_templates"
PLAIN, FIELD = assistant("Twelve."), assistant("Twelve.", reasoning_content="Add.")
INLINE, BEGUN = assistant("<think>\nAdd.\n</think>\n\nTwelve."), assistant("Add.\n</think>\n\nTwelve.")


def template(shown, opening):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.role == 'assistant' %}}{shown}{{% else %}}{{{{ m.content }}}}{{% endif %}}<|im_end|>\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


BARE = "{{ m.content.split('</think>')[-1] }}"
DROPS = template(BARE, "<think>\n")
KEEPS = template("{{ m.content }}", "<think>")
EMPTIES = template(
    "{% if '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}", "<think>\n"
)
FIELD_ONLY = template("<think>{{ m.reasoning_content }}</think>{{ m.content }}", "<think>")
UNPROMPTED = template(BARE, "")
SWITCHED_OFF = template(BARE, "<think>\n\n</think>\n\n")


@pytest.fixture(scope="module")
def merging():
    """Line breaks merge with each other and with the end of a tag, as they do in large vocabularies."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_start|>", END, "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["\n\n", "\n\n", ">\n", "><"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, bos_token="<s>")


def prompts(outcome):
    return [
        ids[: each.tokens.trained.argmax()] for ids, each in zip(outcome.ids, outcome.examples, strict=True)
    ]


def served(tokenizer, messages, **more):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **more)


@pytest.mark.parametrize(
    ("source", "answer", "trained"),
    [
        (DROPS, PLAIN, "\n</think>\n\nTwelve."),
        (DROPS, FIELD, "Add.\n</think>\n\nTwelve."),
        (DROPS, INLINE, "Add.\n</think>\n\nTwelve."),
        (DROPS, BEGUN, "Add.\n</think>\n\nTwelve."),
        (KEEPS, PLAIN, "</think>Twelve."),
        (KEEPS, FIELD, "Add.</think>Twelve."),
        (KEEPS, INLINE, "\nAdd.\n</think>\n\nTwelve."),
        (EMPTIES, PLAIN, "</think>Twelve."),
        (EMPTIES, INLINE, "Add.\n</think>\n\nTwelve."),
        (FIELD_ONLY, FIELD, "Add.</think>Twelve."),
        (FIELD_ONLY, INLINE, "\nAdd.\n</think>\n\nTwelve."),
        (UNPROMPTED, PLAIN, "Twelve."),
        (UNPROMPTED, INLINE, "<think>\nAdd.\n</think>\n\nTwelve."),
        (SWITCHED_OFF, PLAIN, "Twelve."),
    ],
    ids=range(14),
)
def test_an_answer_follows_the_served_prompt_and_ends_its_thought(merging, source, answer, trained):
    tokenizer, asked = with_template(merging, source), [system("Be brief."), user("Two sixes?")]
    got = Outcome(tokenizer, [{"messages": [*asked, answer]}])
    assert (prompts(got), got.trained) == ([served(tokenizer, asked)], [[trained + END]])
    assert got.remarks == {}


def test_both_sides_of_a_pair_follow_the_served_prompt(merging):
    tokenizer = with_template(merging, DROPS)
    got = Outcome(
        tokenizer, [{"prompt": "Two sixes?", "chosen": INLINE["content"], "rejected": "Ten."}], "dpo"
    )
    rejected = got.examples[0].rejected
    assert prompts(got) == [served(tokenizer, [user("Two sixes?")])]
    assert rejected.ids[: rejected.trained.argmax()].tolist() == prompts(got)[0]
    assert got.runs(rejected) == ["\n</think>\n\nTen." + END]


@pytest.mark.parametrize("source", [DROPS, UNPROMPTED])
def test_each_answer_of_a_chat_gets_its_own_prompt_and_keeps_its_reasoning(merging, source):
    tokenizer = with_template(merging, source)
    messages = [user("Two sixes?"), INLINE, user("Doubled?"), assistant("24.", reasoning_content="Twice.")]
    got = Outcome(tokenizer, [{"messages": messages}])
    assert prompts(got) == [served(tokenizer, messages[:1]), served(tokenizer, messages[:3])]
    assert [runs[0].removeprefix("<think>\n") for runs in got.trained] == [
        "Add.\n</think>\n\nTwelve." + END,
        "Twice.\n</think>\n\n24." + END,
    ]
    assert got.remarks == {remarks.BY_ANSWER: 1} and len(set(got.groups)) == 1


def test_a_long_chat_still_trains_each_answer_once(merging):
    messages = [turn for i in range(12) for turn in (user(f"Ask {i}"), assistant(f"Say {i}"))]
    got = Outcome(with_template(merging, DROPS), [{"messages": messages}], max_length=150)
    assert got.trained == [[f"\n</think>\n\nSay {i}{END}"] for i in range(12)]


def test_reasoning_under_a_prompt_that_turns_thinking_off_is_refused(merging):
    got = Outcome(with_template(merging, SWITCHED_OFF), [{"messages": [user("Two sixes?"), FIELD]}])
    assert "turns thinking off" in got.skipped[0]


def test_every_thinking_template_that_trl_ships_is_trained_as_it_is_served(merging):
    sources = {path.stem: path.read_text("utf-8") for path in sorted(REAL.glob("*.jinja"))}
    sources = {name: text for name, text in sources.items() if "think" in text and "training" not in name}
    assert {"deepseek_r1_distill", "olmo3_think", "nemotron_3_nano"} <= sources.keys()
    for name, source in sources.items():
        tokenizer, asked = with_template(merging, source), [user("Two sixes?")]
        rows = [{"messages": [*asked, answer]} for answer in (PLAIN, FIELD, INLINE)]
        got = Outcome(tokenizer, [*rows, {"messages": [*asked, PLAIN, user("Again?"), PLAIN]}])
        assert all("turns thinking off" in reason for reason in got.skipped.values()), name
        assert not got.skipped.keys() & {0, 3}, name
        wanted = [served(tokenizer, asked), served(tokenizer, [*asked, PLAIN, user("Again?")])]
        for prompt, runs, text in zip(prompts(got), got.trained, got.texts, strict=True):
            assert prompt in wanted, name
            if tokenizer.decode(prompt).rstrip().endswith("<think>"):
                assert (runs[0].count("<think>"), runs[0].count("</think>")) == (0, 1), (name, text)
        assert str(got.trained).count("Twelve.") == 5 - len(got.skipped), name


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "nemotron_3_nano"])
def test_a_tool_call_comes_after_the_thought(merging, name):
    tokenizer = with_template(merging, (REAL / f"{name}.jinja").read_text("utf-8"))
    messages = [
        user("Tide?"),
        assistant("", tool_calls=[call()], reasoning_content="Look."),
        result("4"),
        PLAIN,
    ]
    got = Outcome(tokenizer, [{"messages": messages, "tools": [tool()]}])
    thought, _, called = got.trained[0][0].partition("</think>")
    assert thought.strip() == "Look." and "Northquay" in called and "Twelve." in got.trained[-1][-1]


def test_a_template_that_writes_the_date_writes_the_given_one(merging):
    tokenizer = with_template(merging, "{{ strftime_now('%d %b %Y') }}" + KEEPS)
    rows = [{"prompt": "Ask", "completion": "Say"}]
    encoder = Encoder(tokenizer, today=datetime(2025, 3, 4))
    ids = encoder.for_source(Source(path="a"), rows).encode(rows).ids
    assert tokenizer.decode(ids).startswith("04 Mar 2025") and encoder.identity != Encoder(tokenizer).identity
