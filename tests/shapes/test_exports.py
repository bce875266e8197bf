"""Rows as APIs and labelling tools save them."""

import pytest
from encoding import Outcome, assistant, call, result, system, tool, user, with_template
from tiny import CHATML

from tunestream.config.source import Source
from tunestream.text import remarks
from tunestream.text.shapes import likely_kind

REASONING = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
FUNCTION = tool()["function"]
OPENAI = {
    "tools": [tool()],
    "messages": [
        system("Obey."),
        user("Tide?"),
        assistant("", tool_calls=[call()], reasoning_content="Look."),
        result('{"at": 4}'),
        assistant("At four."),
    ],
}


def gemini(called="functionCall", answered="functionResponse", declared="functionDeclarations"):
    schema = {"type": "OBJECT", "properties": {"port": {"type": "STRING", "description": "Where."}}}
    thought = {"text": "Look.", "thought": True}
    asked = {called: {"name": "tide", "args": {"port": "Northquay"}}, "thoughtSignature": "x", "text": None}
    return {
        "systemInstruction": {"role": "system", "parts": [{"text": "Obey."}]},
        "tools": [{declared: [FUNCTION | {"parameters": schema}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {"role": "model", "parts": [thought, asked]},
            {"role": "user", "parts": [{answered: {"name": "tide", "response": {"at": 4}}}]},
            {"role": "model", "parts": [{"text": "At four."}]},
        ],
    }


def bedrock():
    spec = {"name": "tide", "description": "Looks up.", "inputSchema": {"json": FUNCTION["parameters"]}}
    thought = {"reasoningContent": {"reasoningText": {"text": "Look.", "signature": "x"}}}
    use = {"toolUse": {"toolUseId": "1", "name": "tide", "input": {"port": "Northquay"}}}
    return {
        "schemaVersion": "1",
        "system": [{"text": "Obey."}, {"cachePoint": {"type": "default"}}],
        "toolConfig": {"tools": [{"toolSpec": spec}], "toolChoice": {"auto": {}}},
        "messages": [
            user([{"text": "Tide?"}, {"cachePoint": {"type": "default"}}]),
            assistant([thought, use]),
            user([{"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 4}}]}}]),
            assistant([{"reasoningContent": {"redactedContent": "x"}}, {"text": "At four."}]),
        ],
    }


@pytest.mark.parametrize(
    "row", [gemini(), gemini("function_call", "function_response", "function_declarations"), bedrock()]
)
def test_thoughts_tools_calls_and_results_equal_openais(tokenizer, row):
    got, wanted = (Outcome(with_template(tokenizer, REASONING), [each]) for each in (row, OPENAI))
    assert (got.texts, got.trained) == (wanted.texts, wanted.trained) and "Look.|" in got.trained[0][0]
    assert not any("unused" in kind for _, kind in got.encoded.remarks)


def test_a_logged_request_and_its_response_are_one_chat(tokenizer):
    request = gemini()
    row = {"request": request, "response": {"candidates": [{"content": request["contents"].pop()}]}}
    got = Outcome(tokenizer, [row])
    assert (got.texts, got.trained) == (Outcome(tokenizer, [OPENAI]).texts, [["At four.<|im_end|>"]])


def test_a_part_that_is_no_text_is_named(tokenizer):
    row = gemini()
    row["contents"][0]["parts"].append({"inlineData": {"mimeType": "image/png", "data": "x"}})
    assert '"inlineData"' in Outcome(tokenizer, [row]).skipped[0]


def annotation(cancelled=False, **choices):
    results = [{"from_name": k, "type": "choices", "value": {"choices": [v]}} for k, v in choices.items()]
    return {"was_cancelled": cancelled, "result": results}


def label_studio(text, accepted, others):
    given = [*(annotation(True, desk=label) for label in others), *(annotation(desk=x) for x in accepted)]
    return {"id": 1, "data": {"text": text}, "annotations": given, "predictions": [annotation(desk="guess")]}


def argilla(text, accepted, others):
    given = [{"value": x, "status": "discarded"} for x in others] + [{"value": x} for x in accepted]
    return {
        "fields": {"text": text},
        "responses": {"desk": given},
        "suggestions": {"desk": {"value": "guess"}},
    }


def argilla_table(text, accepted, others):
    statuses = ["draft"] * len(others) + ["submitted"] * len(accepted)
    given = {"desk.responses": others + accepted, "desk.responses.status": statuses}
    return {"text": text, "status": "pending", "desk.suggestion": "guess", **given}


@pytest.mark.parametrize("export", [label_studio, argilla, argilla_table])
def test_the_label_is_the_one_that_most_annotators_submitted(tokenizer, export):
    votes = [(["news"], ["sport"]), ([], ["sport"]), (["art", "sport", "sport"], []), (["art", "news"], [])]
    rows = [export(f"Text {i}", *each) for i, each in enumerate(votes)]
    got = Outcome(tokenizer, rows, "classify")
    assert (got.texts, got.encoded.labels) == (["Text 0", "Text 2"], ["news", "sport"])
    assert (got.skipped, got.remarks) == ({}, {remarks.UNLABELLED: 2})
    assert likely_kind(Source(path="a"), rows) == "classify"


def test_each_of_several_questions_is_a_column(tokenizer):
    rows = [{"data": {"headline": "Ferry late"}, "annotations": [annotation(desk="news", mood="glum")]}]
    for text in ("{headline}", "{data.headline}"):
        got = Outcome(tokenizer, rows, "classify", text=text, label="{mood}")
        assert (got.texts, got.encoded.labels) == (["Ferry late"], ["glum"])


@pytest.mark.parametrize("label", [{"label": "news"}, {"accept": ["news"], "options": [{"id": "news"}]}])
def test_prodigys_verdict_picks_the_rows_and_is_no_answer(tokenizer, label):
    rows = [
        {"text": f"Text {x}", "_task_hash": 1, "answer": x, **label} for x in ("reject", "accept", "ignore")
    ]
    got = Outcome(tokenizer, rows, "classify")
    assert (got.texts, got.encoded.labels, got.remarks) == (
        ["Text accept"],
        ["news"],
        {remarks.UNLABELLED: 2},
    )
    assert Outcome(tokenizer, rows).trained == [["news<|im_end|>"]]
    assert Outcome(tokenizer, rows, "classify", label="{answer}").encoded.labels == [
        "reject",
        "accept",
        "ignore",
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "Ferry late", "label": label} for label in (["news"], [])],
        [
            {"inputs": {"text": "Ferry late"}, "annotation": "news", "status": status}
            for status in ("Validated", "Discarded")
        ],
    ],
    ids=["doccano", "argilla 1"],
)
def test_a_text_without_a_label_is_no_bad_row(tokenizer, rows):
    got = Outcome(tokenizer, rows, "classify")
    assert (got.encoded.labels, got.skipped, got.remarks) == (["news"], {}, {remarks.UNLABELLED: 1})
