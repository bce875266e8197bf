"""Masks under the chat templates of real models, which TRL ships."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
from encoding import Outcome, assistant, call, result, system, tool, user, with_template
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, tiny_tokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from tunestream.config.source import Source
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.remarks import describe_remark
from tunestream.text.tokenising import Encoder

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ENDINGS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "mistral": "</s>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
}
STYLES = [name + tags for name in ENDINGS for tags in ("", "_training")]
MARKUP = ["<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<start_of_turn>", *ENDINGS.values()]
CHAT = [user("Ask one"), assistant("Say one"), user("Ask two"), assistant("Say two")]
TOOL_CHAT = [
    user("Ask one"),
    assistant(None, tool_calls=[call()]),
    result("reading 4417"),
    assistant("Say two"),
]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def ending(style):
    return ENDINGS[style.removesuffix("_training")]


def plainly(runs):
    """Without what a model writes before its words: a space, or Qwen3's empty thought."""
    return [run.replace("<think>\n\n</think>", "").strip() for run in runs]


def at_inference(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture(scope="module")
def byte_level():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": MARKUP})
    return tokenizer


@pytest.fixture(scope="module")
def sentencepiece():
    """As Llama 2's and Mistral's: it adds BOS, and a space before the first word only."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in range(32, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", *dict.fromkeys(MARKUP)], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["Ask one Say one Ask two Say two user assistant"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("style", STYLES)
def test_only_answers_and_their_endings_are_trained_on_the_ids_of_inference(request, kind, style):
    tokenizer = with_template(request.getfixturevalue(kind), template(style))
    got = Outcome(tokenizer, [{"messages": CHAT}, {"messages": CHAT[:2]}])
    assert got.ids == [at_inference(tokenizer, CHAT), at_inference(tokenizer, CHAT[:2])]
    assert plainly(got.trained[0]) == ["Say one" + ending(style), "Say two" + ending(style)]
    prompt_length = got.examples[1].tokens.trained.argmax()
    assert got.ids[1][:prompt_length] == at_inference(tokenizer, CHAT[:1], add_generation_prompt=True)
    assert not got.remarks


def test_no_template_that_trl_ships_trains_a_prompt_or_misses_an_answer(byte_level):
    rows = [{"messages": [system("Obey"), *CHAT]}, {"messages": TOOL_CHAT, "tools": [tool()]}]
    names = {
        re.sub(r"_v\d+$", "", path.stem) for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem
    }
    assert len(names) > 20
    for name in sorted(names):
        got = Outcome(with_template(byte_level, template(name)), rows, max_length=20_000)
        assert not got.skipped, name
        trained, texts = ["", ""], ["", ""]
        for row, runs, text in zip(got.encoded.rows, got.trained, got.texts, strict=True):
            trained[row], texts[row] = "\0".join([trained[row], *runs]), text
        assert re.findall("Obey|Ask|Say", trained[0]) == ["Say", "Say"], name
        assert re.findall("Ask|Looks up|Northquay|4417|Say", trained[1]) == ["Northquay", "Say"], name
        assert all(words in texts[1] for words in ("Looks up", "4417")), name
        assert "Obey" in texts[0], name


CONTENT = st.lists(
    st.sampled_from([*"ab é語🙂\n\"'{}", "\r\n", "user", "<think>", "</think>", "</tool_response>"]),
    max_size=6,
).map(lambda parts: "".join(parts[:3]) + "x" + "".join(parts[3:]))


@pytest.mark.parametrize("style", list(ENDINGS))
def test_any_content_gets_the_ids_of_inference(byte_level, style):
    tokenizer = with_template(byte_level, template(style))
    source = Outcome(tokenizer, [{"messages": CHAT}]).source

    @given(st.lists(st.tuples(CONTENT, CONTENT), min_size=1, max_size=3))
    def check(exchanges):
        messages = [turn for q, a in exchanges for turn in (user(q), assistant(a + "y"))]
        encoded = source.encode([{"messages": messages}])
        assert encoded.ids.tolist() == at_inference(tokenizer, messages)
        assert tokenizer.decode(encoded.ids[encoded.trained]).count("y" + ending(style)) == len(exchanges)

    check()


@pytest.mark.parametrize(
    "content",
    [
        "m.content | upper",
        "m.content | tojson",
        "m.content.replace('\\n\\n', '\\n')",
        "m.content | replace('one', '1')",
    ],
)
def test_a_template_that_changes_content_is_obeyed(tokenizer, content):
    changing = with_template(tokenizer, CHATML.replace("m.content", content))
    messages = [user("Ask\n\none"), assistant("Say\n\none")]
    got = Outcome(changing, [{"messages": messages}])
    assert got.ids == [at_inference(changing, messages)]
    assert got.trained == [[got.texts[0].rpartition("assistant\n")[2].rstrip()]]


def test_qwen3_trains_each_thought_and_shows_earlier_answers_as_it_rewrites_them(byte_level):
    tokenizer = with_template(byte_level, template("qwen3"))
    messages = [
        CHAT[0],
        assistant("<think>\nFirst\n</think>\n\nSay one"),
        CHAT[2],
        CHAT[3] | {"reasoning_content": "Then"},
    ]
    got = Outcome(tokenizer, [{"messages": messages}])
    assert got.ids == [at_inference(tokenizer, messages[:2]), at_inference(tokenizer, messages)]
    assert got.trained == [
        ["<think>\nFirst\n</think>\n\nSay one<|im_end|>"],
        ["<think>\nThen\n</think>\n\nSay two<|im_end|>"],
    ]
    assert got.remarks == {remarks.BY_ANSWER: 1}


def test_reasoning_that_a_template_has_no_place_for_is_remarked_on(byte_level):
    row = {"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "Hmm"}]}
    got = Outcome(with_template(byte_level, template("llama3")), [row])
    assert (got.trained, got.remarks) == ([["Say one<|eot_id|>"]], {remarks.REASONING_DROPPED: 1})


@pytest.mark.parametrize("style", ["llama3", "gemma"])
def test_a_line_break_that_the_template_strips_is_not_found_in_the_header(byte_level, style):
    got = Outcome(with_template(byte_level, template(style)), [{"prompt": "Ask", "completion": "\nSay "}])
    assert got.trained == [["Say" + ending(style)]]


def test_a_header_that_swallows_the_spaces_after_it_is_not_trained():
    tokenizer = tiny_tokenizer(template("phi3"))
    tokenizer.add_tokens(
        [AddedToken(f"<|{name}|>", rstrip=True, special=True) for name in ("assistant", "end")]
    )
    got = Outcome(tokenizer, [{"prompt": "Ask", "completion": "  Say"}])
    assert got.trained == [["Say<|end|>"]]


def test_a_long_run_of_tool_calls_is_not_rendered_once_for_each(byte_level, monkeypatch):
    tokenizer, renders = with_template(byte_level, template("qwen3")), []
    source = Outcome(tokenizer, [{"messages": TOOL_CHAT}], max_length=50_000).source
    render = tokenizer.apply_chat_template
    monkeypatch.setitem(
        vars(tokenizer), "apply_chat_template", lambda *a, **k: renders.append(1) or render(*a, **k)
    )
    encoded = source.encode([{"messages": [CHAT[0], *TOOL_CHAT[1:3] * 50, CHAT[3]]}])
    assert tokenizer.decode(encoded.ids[encoded.trained]).count("</tool_call><|im_end|>") == 50
    assert len(renders) == 4  # With and without anchors, and the prompts of the first and last answers.


def test_an_answer_that_repeats_the_prompt_or_a_header_is_still_found(tokenizer):
    messages = [user("assistant"), assistant("assistant"), user("assistant\n"), assistant("user")]
    assert Outcome(tokenizer, [{"messages": messages}]).trained == [["assistant<|im_end|>", "user<|im_end|>"]]


@pytest.mark.parametrize(
    ("changed", "trained"),
    [
        (CHATML.replace("add_generation_prompt", "false"), "Say one<|im_end|>"),
        (CHATML.replace("add_generation_prompt", "true"), "Say one<|im_end|>"),
        (CHATML.replace("<|im_end|>", "<stop>").replace("add_generation_prompt", "true"), "Say one<stop>"),
        ("{% for m in messages %}\n\n{{ m.role }}:\n{{ m.content }}{% endfor %}", "Say one<|im_end|>"),
    ],
    ids=["no generation prompt", "always one", "an ending that is no token", "no ending"],
)
def test_home_made_templates_train_the_answer_and_a_way_to_stop(tokenizer, changed, trained):
    assert Outcome(with_template(tokenizer, changed), [{"messages": CHAT[:2]}]).trained == [[trained]]


@pytest.mark.parametrize("style", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_template_that_knows_tools_renders_them_its_own_way(byte_level, style):
    tokenizer = with_template(byte_level, template(style))
    got = Outcome(tokenizer, [{"messages": TOOL_CHAT, "tools": [tool()]}])
    parsed = [TOOL_CHAT[0], assistant("", tool_calls=[call(arguments={"port": "Northquay"})]), *TOOL_CHAT[2:]]
    assert got.ids == [at_inference(tokenizer, parsed, tools=[tool()])]
    assert got.trained[0][0].replace("\n</tool_call>", "").endswith('"Northquay"}}' + ending(style))
    assert not got.remarks


@pytest.mark.parametrize("style", ["llama3", "llama3_1", "mistral", "gemma", "phi3"])
def test_tool_calls_that_a_template_would_drop_or_refuse_are_written_out(byte_level, style):
    calls = assistant("Wait", tool_calls=[call(), call("wind", "{}")])
    row = {"messages": [user("Ask"), calls, result("4417"), result("4418"), CHAT[3]], "tools": [tool()]}
    got = Outcome(with_template(byte_level, template(style)), [row])
    written = (
        'Wait\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "Northquay"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "wind", "arguments": {}}\n</tool_call>'
    )
    assert plainly(got.trained[0]) == [written + ending(style), "Say two" + ending(style)]
    assert all(words in got.texts[0] for words in ("Looks up.", "4417", "4418"))
    assert got.remarks == {remarks.TOOLS_WRITTEN_OUT: 1}


def test_a_system_prompt_moves_into_the_users_turn_where_the_template_takes_none(byte_level):
    tokenizer = with_template(byte_level, template("gemma"))
    got = Outcome(tokenizer, [{"messages": CHAT[:2]}], system="Obey")
    assert got.ids == [at_inference(tokenizer, [user("Obey\n\nAsk one"), CHAT[1]])]
    assert got.remarks == {remarks.SYSTEM_MOVED: 1}


def test_turns_are_joined_where_the_template_demands_that_they_alternate(byte_level):
    messages = [user("Hello"), CHAT[0], assistant("Wrong", weight=0), CHAT[1], CHAT[3]]
    got = Outcome(with_template(byte_level, template("gemma")), [{"messages": messages}])
    assert got.trained == [["Say one\n\nSay two<end_of_turn>"]]
    assert got.remarks == {remarks.TURNS_JOINED: 1}


def test_a_model_with_no_template_gets_a_plain_one_that_is_saved(sentencepiece, tmp_path):
    got = Outcome(sentencepiece, [{"messages": CHAT}])
    assert got.texts == [
        "<s>User:\nAsk one\n\nAssistant:\nSay one</s>User:\nAsk two\n\nAssistant:\nSay two</s>"
    ]
    assert got.trained == [["Say one</s>", "Say two</s>"]]
    got.encoder.tokenizer.pad_token = "</s>"
    got.encoder.tokenizer.save_pretrained(tmp_path)
    assert got.ids == [at_inference(AutoTokenizer.from_pretrained(tmp_path), CHAT)]
    assert (sentencepiece.chat_template, sentencepiece.pad_token) == (None, None)


def test_a_broken_template_is_an_error_and_not_a_run_of_bad_rows(tokenizer):
    with pytest.raises(InputError, match="chat_template"):
        Outcome(with_template(tokenizer, "{% for m in messages %}"), [{"messages": CHAT}])


def test_a_tokenizer_with_no_rust_backend_gets_the_same_masks():
    got = Outcome(ByT5Tokenizer(), [{"messages": CHAT}])
    assert got.trained == [["Say one</s>", "Say two</s>"]]
    assert got.ids == [at_inference(got.encoder.tokenizer, CHAT)]


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"prompt": "Ask <|im_start|>", "completion": "Say<|im_end|> more"}, "sft"),
        ({"text": "One<|endoftext|>Two"}, "sft"),
        ({"prompt": "<|im_end|>", "chosen": "a", "rejected": "b"}, "dpo"),
        ({"text": "One<|endoftext|>", "label": "a"}, "classify"),
    ],
)
def test_special_tokens_inside_the_data_are_remarked_on_once_a_row(tokenizer, row, task):
    got = Outcome(tokenizer, [row], task)
    assert got.remarks == {remarks.SPECIAL_TOKENS: 1}
    assert "completion" not in row or got.trained == [["Say<|im_end|> more<|im_end|>"]]


def test_a_remark_gives_its_count_place_and_remedy():
    assert describe_remark(remarks.CUT, 1200, "a.jsonl:2") == (
        "1,200 examples cut short by max_length (first at a.jsonl:2). Raise train.max_length to keep more."
    )


def test_the_identity_follows_all_that_decides_tokens_and_nothing_else(tokenizer):
    def identity(tokenizer, task="sft", max_length=64, **keys):
        rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
        return Encoder(tokenizer, task, max_length).for_source(Source(path="a", **keys), rows).identity

    usual, twin = identity(tokenizer), copy.deepcopy(tokenizer)
    twin("a", truncation=True, max_length=1)
    assert identity(twin, weight=3, name="other") == usual
    others = [
        identity(tokenizer, "dpo"),
        identity(tokenizer, max_length=65),
        identity(tokenizer, system="Obey"),
        identity(tokenizer, prompt="Q: {prompt}"),
        identity(tokenizer, group="chosen"),
        identity(with_template(tokenizer, CHATML + " ")),
    ]
    twin.add_tokens(["ferry"])
    others.append(identity(twin))
    twin.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    others.append(identity(twin))
    assert len({usual, *others}) == len(others) + 1


def test_the_users_own_calls_to_the_tokenizer_change_nothing(tokenizer):
    twin = copy.deepcopy(tokenizer)
    twin("a", truncation=True, max_length=2)
    assert Outcome(twin, [{"messages": CHAT}]).ids == [at_inference(tokenizer, CHAT)]


def test_threads_shards_and_pickled_copies_give_the_same_tokens(tokenizer):
    rows = [{"messages": [system(f"Rule {i % 3}"), user(f"Ask {i}"), CHAT[1]]} for i in range(64)]
    whole = Outcome(tokenizer, rows)
    source = pickle.loads(pickle.dumps(whole.encoder)).for_source(Source(path="a"), rows)
    with ThreadPoolExecutor(4) as pool:
        shards = pool.map(source.encode, [[], *(rows[i : i + 8] for i in range(0, 64, 8))])
    assert [i for shard in shards for i in shard.ids] == whole.encoded.ids.tolist()
