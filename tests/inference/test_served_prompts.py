"""A saved model, asked as a server asks it, sees the prompt that it was trained on."""

import io
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, colour_rows, tiny_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import tunestream
from tunestream.train.served_template import Prompts, carry_prompts, without_prompts

NO_SYSTEM = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('No.') }}{% endif %}" + CHATML
IN_PARTS = (
    "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text + '' }}{% endfor %}{% endfor %}"
)
AWKWARD = [
    "{{ 7 * 7 }}",
    "%}",
    "{% raw %}",
    "\n{#- The model's own template. #}\n",
    "\"'\\",
    "\\n\r\x00é😀",
    "a",
]
TEXTS = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=4).map("".join)


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def rendered(template, messages):
    return render_jinja_template([messages], chat_template=template, add_generation_prompt=True)[0][0]


def carried(folder, template, prompts):
    (file := folder / "chat_template.jinja").write_text(template)
    carry_prompts(folder, prompts)
    return file.read_text(encoding="utf-8")


def served(folder, message="Hi"):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat(("user", message)), tokenize=False, add_generation_prompt=True)


@given(system=TEXTS, before=TEXTS, after=TEXTS)
def test_users_text_stays_text_and_is_put_in_once(tmp_path_factory, system, before, after):
    template = carried(tmp_path_factory.mktemp("model"), CHATML, Prompts(system, (before, after)))
    whole = chat(("system", system), ("user", f"{before}Hi{after}"))
    assert rendered(template, chat(("user", "Hi"))) == rendered(template, whole) == rendered(CHATML, whole)
    assert without_prompts(template) == CHATML


def test_a_requests_own_system_prompt_wins_and_every_message_is_filled_in(tmp_path):
    template = carried(tmp_path, CHATML, Prompts("Be brief.", ("", " or ", "")))
    asked = chat(("system", "Mine."), ("user", "A"), ("assistant", "B"), ("user", "C"))
    meant = chat(("system", "Mine."), ("user", "A or A"), ("assistant", "B"), ("user", "C or C"))
    assert rendered(template, asked) == rendered(CHATML, meant)


def test_a_template_gets_the_system_prompt_in_the_form_that_it_takes(tmp_path):
    prompts = Prompts("Be brief.", ("Say: ", ""))
    found = rendered(carried(tmp_path, NO_SYSTEM, prompts), chat(("user", "Hi")))
    assert found == rendered(CHATML, chat(("user", "Be brief.\n\nSay: Hi")))
    found = rendered(carried(tmp_path, IN_PARTS, prompts), chat(("user", [{"type": "text", "text": "Hi"}])))
    assert found == "<system>Be brief.<user>Say: Hi"


def test_every_export_answers_as_chat_does(good, weak, tmp_path, command, monkeypatch):
    expected = rendered(CHATML, chat(("system", "Be brief."), ("user", "Say: Hi")))
    older = shutil.copytree(weak.path, tmp_path / "older")
    (older / "best" / "chat_template.jinja").write_text(CHATML)
    for index, arguments in enumerate(
        [[older], [weak.path, "--merge"], [weak.path, "--trial", 0], [good.path]]
    ):
        command("export", *arguments, "--to", to := tmp_path / str(index))
        assert served(to) == served(weak.path / "best") == expected
    messages = [row["prompt"] for row in colour_rows(6, seed=2)]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(messages)))
    model, tokenizer = (kind.from_pretrained(to) for kind in (AutoModelForCausalLM, AutoTokenizer))
    for message, reply in zip(messages, command("chat", good.path, "--json")[0], strict=True):
        ids = tokenizer(served(to, message), return_tensors="pt").input_ids
        written = model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]
        assert tokenizer.decode(written, skip_special_tokens=True) == reply["answer"]


def test_a_study_of_a_saved_model_has_only_its_own_prompts(weak, trained):
    reading = {"prompt": "Tell: {asked}", "completion": "{said}"}
    result = trained("retold", "new.jsonl", reading, model=str(weak.path / "best"))
    assert "Say:" not in result.samples[0]["prompt"] and "Be brief" not in result.samples[0]["prompt"]
    assert served(result.path / "best") == rendered(CHATML, chat(("user", "Tell: Hi")))


def test_what_needs_more_than_a_message_is_left_to_the_caller(trained, project, tmp_path, command):
    write_jsonl(project / "wide.jsonl", [row | {"to": "Ann"} for row in colour_rows(30)])
    reading = {"prompt": "{to} asks: {prompt}", "system": "Serve {to} well."}
    err = command("export", trained("wide", "wide.jsonl", reading).path, "--to", tmp_path / "a")[1]
    card = (tmp_path / "a" / "README.md").read_text()
    assert "can't add the study's system and prompt" in err and all(text in card for text in reading.values())
    assert served(tmp_path / "a") == rendered(CHATML, chat(("user", "Hi")))
    path = str(project / "wide.jsonl")
    data = [
        {"path": path, "name": word, "prompt": word + ": {prompt}", "system": "Say {yes}."} for word in "AB"
    ]
    err = command("export", trained("differing", data=data).path, "--to", tmp_path / "b")[1]
    assert "can't add the study's prompt" in err
    assert served(tmp_path / "b") == rendered(CHATML, chat(("system", "Say {yes}."), ("user", "Hi")))


TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Höhe <b>"}} for name in ("tide", "wind")
]
CALLS = [
    {"type": "function", "function": {"name": "tide", "arguments": a}} for a in ('{"at":1}', {"at": "é"})
]
CALLING = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    *chat(("tool", "12:04"), ("tool", "13:00")),
    {"role": "assistant", "content": "Once more.", "tool_calls": CALLS[:1]},
    *chat(("tool", "14:00"), ("assistant", "At noon."), ("user", "Thanks."), ("assistant", "Yes.")),
]
NO_RESULTS = "{% for m in messages if m.role == 'tool' %}{{ raise_exception('No.') }}{% endfor %}" + CHATML


@pytest.mark.parametrize("system", [[], chat(("system", "Mine."))])
@pytest.mark.parametrize(
    "template",
    [CHATML, NO_SYSTEM, NO_RESULTS, "{{ tools | tojson }}" + CHATML],
)
def test_a_request_with_tools_is_written_out_as_in_training(tmp_path, template, system):
    tokenizer, row = tiny_tokenizer(template), {"messages": system + CALLING, "tools": TOOLS}
    trained = next(iter(tunestream.stream(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=tokenizer)))
    tokenizer.chat_template = carried(tmp_path, template, Prompts(rewrites=True))
    text = tokenizer.apply_chat_template(row["messages"], TOOLS, tokenize=False)
    assert "wind" in text and text.strip() == tokenizer.decode(trained["input_ids"]).strip()


def test_a_model_that_was_trained_on_tools_is_shown_them(trained, project):
    write_jsonl(project / "tools.jsonl", [row | {"tools": TOOLS} for row in colour_rows(30)])
    tokenizer = AutoTokenizer.from_pretrained(trained("tooled", "tools.jsonl", {}).path / "best")
    assert '<tools>\n{"name": "tide"' in tokenizer.apply_chat_template(CALLING[:1], TOOLS, tokenize=False)
