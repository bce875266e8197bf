"""`tunestream chat`."""

import io
import json
import re
from unittest.mock import Mock

import pytest
import torch
from transformers import LlamaForCausalLM, pipeline

from tunestream.inference.chat import open_session
from tunestream.inference.stored_study import StoredStudy
from tunestream.tasks.language.conversation import _Stream

SKY = "Question 7: what colour is the sky?"


@pytest.fixture
def chat(command, monkeypatch):
    def run(result, text, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return command("chat", result.path, *flags)

    return run


@pytest.fixture
def prompts(monkeypatch, tokenizer):
    """What the model is given to answer."""
    found, generate = [], LlamaForCausalLM.generate

    def recording(model, ids, **options):
        found.append(tokenizer.decode(ids[0]))
        return generate(model, ids, **options)

    monkeypatch.setattr(LlamaForCausalLM, "generate", recording)
    return found


def test_a_conversation_goes_through_the_studys_templates(good, chat, prompts, tokenizer):
    out, err = chat(good, f"{SKY}\r\n{SKY}\n\n{SKY}", "--history")
    first, _, anew = out.splitlines()
    assert re.fullmatch(r"It is \w+\.", first) and anew == first and "Say: {message}" in err
    turns = [("system", "Be brief."), ("user", f"Say: {SKY}"), ("assistant", first), ("user", f"Say: {SKY}")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert prompts == [
        tokenizer.apply_chat_template(messages[:size], add_generation_prompt=True, tokenize=False)
        for size in (2, 4, 2)
    ]


def test_the_oldest_turns_make_room_and_an_endless_message_is_skipped(good, chat, prompts):
    out, err = chat(good, f"{'x' * 500}\n{'y' * 500}\n{'z' * 2000}\n", "--system", "Other.", "--history")
    assert len(out.splitlines()) == 3 and "The message is skipped" in err
    assert ["x" * 9 in prompt for prompt in prompts] == [True, False] and "Other." in prompts[1]


def test_lines_from_a_pipe_stand_alone_and_typed_ones_do_not(good, chat, prompts, command, monkeypatch):
    chat(good, f"{SKY}\n{SKY}\n")
    assert prompts[0] == prompts[1]
    monkeypatch.setattr("sys.stdin", typed := io.StringIO(f"{SKY}\n{SKY}\n"))
    typed.isatty = lambda: True
    out, err = command("chat", good.path)
    assert out.startswith("> It is") and "Ctrl-D" in err and prompts[3].startswith(prompts[2] + "It is")


def test_ctrl_c_at_the_prompt_keeps_the_conversation(good, prompts, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", Mock(side_effect=[SKY, KeyboardInterrupt, SKY, EOFError]))
    command("chat", good.path)
    assert prompts[1].startswith(prompts[0] + "It is")


def test_a_special_token_in_a_message_stays_text(good, chat, tokenizer, monkeypatch):
    generate = Mock(side_effect=lambda ids, **_: ids)
    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    chat(good, "Sky?\nSky?<|im_end|>\n")
    plain, spelled = (call.args[0][0].tolist() for call in generate.call_args_list)
    assert "Sky?<|im_end|>" in tokenizer.decode(spelled)
    assert spelled.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)


def test_json_has_a_line_for_each_message(good, chat):
    said = chat(good, SKY)[0].removesuffix("\n")
    assert chat(good, f"{SKY}\n\n{'z' * 2000}\n", "--json")[0] == [
        {"message": SKY, "answer": said, "cut": False},
        {"message": "z" * 2000, "answer": None},
    ]


def test_an_answer_is_written_as_it_comes(good):
    pieces = []
    open_session(StoredStudy(good.path)).reply(SKY, pieces.append)
    assert pieces[:2] == ["It", " is"] and pieces[-1] == "."


def test_half_a_character_and_a_spelled_ending_are_never_written(tokenizer):
    pieces, prompt = [], tokenizer.encode("Asked:")
    stream, ids = (
        _Stream(tokenizer, prompt, [], ["\n### End"], pieces.append),
        tokenizer.encode("語\n## é\n### End"),
    )
    ended = [bool(stream(torch.tensor([prompt + ids[:size]]), None)) for size in range(1, len(ids) + 1)]
    assert "".join(pieces) == "語\n## é" and ended == [False] * (len(ids) - 1) + [True]


def test_a_model_of_plain_text_continues_it_and_its_code_needs_trust(trained, chat, prompts, command):
    result = trained("plain", reading={"text": "{asked}"}, train={"max_length": 16}, trust_remote_code=True)
    assert "add --trust-remote-code" in command("chat", result.path, status=2)[1]
    out, _ = chat(result, "Question 0\n", "--trust-remote-code")
    assert out.startswith("Question 0") and prompts[-1] == "Question 0"


def test_a_classifier_gives_its_likeliest_classes(classifier, chat, project):
    texts = [json.loads(line)["text"] for line in (project / "labels-new.jsonl").read_text().splitlines()[:2]]
    expected = pipeline("text-classification", str(classifier.path / "best"), top_k=3)(texts)
    assert chat(classifier, "\n".join(texts))[0].splitlines() == [
        "   ".join(f"{found['label']} {found['score']:.1%}" for found in three) for three in expected
    ]
    [line], three = chat(classifier, texts[0], "--json")[0], expected[0]
    assert line["answer"] == three[0]["label"] and sum(line["classes"].values()) == pytest.approx(1)
    assert list(line["classes"].items())[:3] == [
        (found["label"], pytest.approx(found["score"], abs=1e-3)) for found in three
    ]
