import json
import re
from pathlib import Path

import pytest
from encoding import Outcome, assistant, call, result, system, tool, user
from hypothesis import given
from hypothesis import strategies as st

from tunestream.config.source import Source
from tunestream.data.columns import conversation_column, is_known_column
from tunestream.data.rows import BadRow
from tunestream.errors import InputError
from tunestream.text.shapes import likely_kind

Q, A = "Which ferry?", "The first."
CHAT = [user(Q), assistant(A)]
END = "<|im_end|>"


def chatml(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "completion": A},
        {" Question": Q, "ANSWER ": A, "id": 7},
        {"userMessage": Q, "Assistant Response": A},
        {"input": Q, "output": A},
        {"user": "ann", "message": Q, "response": A},
        {"column1": "0", "column2": Q, "column3": A},
        {"request": {"messages": [user(Q)]}, "response": {"choices": [{"message": assistant(A)}]}},
        {"instruction": Q, "input": None, "output": A, "text": "all of it again"},
        {"instruction": Q, "input": float("nan"), "output": A},
        {"problem": Q, "solution": A, "answer": "1"},
        {"prompt": Q, "canonical_solution": A, "test": "assert"},
        {"question": Q, "answers": {"text": [A, "First"], "answer_start": [0, 4]}},
        {"prompt": Q, "completion": A, "tools": ["hammer"]},
        {"mr": Q, "ref": A},
        {"source": Q, "target": A},
        {"dialogue": Q, "summary": A},
        {"column1": Q, "column2": A},
        {"text": Q, "category": A},
        {"prompt": Q, "completion": A, "conversation": "c-17", "messages": None},
        {"prompt": Q, "chosen": A, "rejected": "No."},
        {"prompt": [user(Q)], "completion": [assistant(A)]},
        {"messages": [user(Q)], "response": A},
        {"messages": CHAT, "id": "0", "source": "desk", "model": "m", "system_prompt": ""},
        {"Messages": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {"messages": [json.dumps(message) for message in CHAT]},
        {"any_name": CHAT, "id": 3},
        {"messages": [{"Role": "USER", "Content": Q}, {"Role": " Assistant", "Content": A}]},
        {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]},
        {"conversation": [{"human": Q, "assistant": A}]},
        {"messages": [user([{"type": "text", "text": Q}]), assistant(["The ", {"text": "first."}])]},
        {"messages": [*CHAT, user("And then?")]},
        {"messages": [*CHAT, user("And then?"), assistant("")]},
        {
            "messages": [user(Q) | {"tool_calls": None}, assistant(A, weight=None, tool_calls=[])],
            "tools": None,
        },
    ],
    ids=lambda row: "-".join(row),
)
def test_every_shape_of_one_exchange_gives_the_same_example_in_the_same_group(tokenizer, row):
    got = Outcome(tokenizer, [row])
    assert got.texts == [chatml(tokenizer, CHAT)]
    assert got.trained == [[A + END]]
    assert got.groups == Outcome(tokenizer, [{"prompt": Q, "completion": "Other."}]).groups


def test_an_optional_input_joins_the_instruction_even_when_the_sample_had_none(tokenizer):
    source = Outcome(tokenizer, [{"instruction": Q, "output": A}]).source
    encoded = source.encode([{"instruction": "Shorten.", "input": "starboard", "output": "Stbd."}])
    assert tokenizer.decode(encoded.ids) == chatml(
        tokenizer, [user("Shorten.\n\nstarboard"), assistant("Stbd.")]
    )


def test_alpaca_history_comes_before_the_instruction(tokenizer):
    got = Outcome(tokenizer, [{"instruction": Q, "output": A, "history": [["Hello", "Ahoy"]]}])
    assert got.texts == [chatml(tokenizer, [user("Hello"), assistant("Ahoy"), *CHAT])]


def test_files_of_one_source_may_differ_in_shape(tokenizer):
    got = Outcome(
        tokenizer, [{"prompt": Q, "completion": A}, {"Question": Q, "Answer": A}, {"messages": CHAT}]
    )
    assert got.texts == [chatml(tokenizer, CHAT)] * 3


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (12, "12"),
        (0, "0"),
        (False, "false"),
        (["a"], '["a"]'),
        ({"é": [1, None]}, '{"é": [1, null]}'),
        ('[{"a":1}]', '[{"a":1}]'),
    ],
)
def test_an_answer_that_is_no_string_is_trained_as_json_spells_it(tokenizer, value, text):
    assert Outcome(tokenizer, [{"prompt": Q, "completion": value}]).trained == [[text + END]]


def test_numbers_inside_json_text_keep_their_spelling(tokenizer):
    cell = '[{"role": "user", "content": "Version?"}, {"role": "assistant", "content": 1.10}]'
    assert Outcome(tokenizer, [{"messages": cell}]).trained == [["1.10" + END]]


@pytest.mark.parametrize("weight", [0, 0.0, "0", False])
def test_an_answer_of_weight_0_is_seen_but_not_trained(tokenizer, weight):
    got = Outcome(tokenizer, [{"messages": [user("Pier?"), assistant("Wrong.", weight=weight), *CHAT]}])
    assert "Wrong." in got.texts[0]
    assert got.trained == [[A + END]]


def test_a_sources_system_prompt_goes_to_rows_that_have_none(tokenizer):
    rows = [
        {"messages": CHAT},
        {"messages": [system("Own."), *CHAT]},
        {"messages": CHAT, "system": "Column."},
    ]
    got = Outcome(tokenizer, rows, system="Reply as {json} or {{x}}.")
    wanted = ["Reply as {json} or {{x}}.", "Own.", "Column."]
    assert got.texts == [chatml(tokenizer, [system(text), *CHAT]) for text in wanted]
    assert len(set(got.groups)) == 1


def test_sharegpt_and_legacy_tool_calls_equal_openais(tokenizer):
    function = call()["function"]
    written = json.dumps({"name": "tide", "arguments": {"port": "Northquay"}})
    spoken = [("human", Q), ("function_call", written), ("observation", "4417"), ("gpt", A)]
    rows = [
        {
            "messages": [user(Q), assistant(None, tool_calls=[call()]), result("4417"), CHAT[1]],
            "tools": [tool()],
        },
        {
            "messages": [
                user(Q),
                assistant(None, function_call=function),
                {"role": "function", "content": 4417},
                CHAT[1],
            ],
            "functions": [tool()["function"] | {"strict": None}],
        },
        {
            "conversations": [{"from": f, "value": v} for f, v in spoken],
            "tools": json.dumps([tool()["function"]]),
        },
    ]
    got = Outcome(tokenizer, rows)
    assert got.texts == got.texts[:1] * 3
    assert got.trained[0] == [f"<tool_call>\n{written}\n</tool_call>{END}", A + END]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": Q, "completion": " "}, 'the answer "completion" is empty'),
        ({"prompt": None, "completion": A}, 'the prompt "prompt" is empty'),
        ({"prompt": Q}, 'only "prompt"'),
        ({"other": "words"}, 'only "other"'),
        ({"prompt": Q, "text": "words"}, 'only "prompt", "text"'),
        ({}, "empty"),
        ({"prompt": Q, "completion": "half \ud83d"}, "surrogate"),
        ({"messages": [system("half \ud83d"), *CHAT]}, "surrogate"),
        ({"prompt": Q, "completion": b"\xff"}, "not text"),
        ({"messages": []}, "no assistant turn"),
        ({"messages": [user(Q)]}, "no assistant turn"),
        ({"messages": [user(Q), assistant(A, weight="heavy")]}, '"heavy"'),
        ({"messages": [user(Q), {"role": "narrator", "content": A}]}, '"narrator"'),
        ({"messages": [user(Q), 3]}, "no role"),
        ({"messages": '[{"role": "user", "cont'}, "valid JSON"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), CHAT[1]]}, '"image_url"'),
        ({"messages": [user(Q), assistant(None, tool_calls=[{"function": {}}])]}, "no name"),
        ({"messages": CHAT, "tools": "a hammer"}, "tools are not JSON"),
        (BadRow("not JSON"), "not JSON"),
    ],
)
def test_a_bad_row_is_skipped_with_its_cause_and_its_neighbours_keep_their_places(tokenizer, row, reason):
    good = {"prompt": Q, "completion": A}
    got = Outcome(tokenizer, [good, None, row, good])
    assert list(got.skipped) == [2]
    assert reason in got.skipped[2]
    assert (got.encoded.rows.tolist(), len(got.encoded.places)) == ([0, 3], 4)


KEYS = st.sampled_from(
    [
        *("messages", "prompt", "completion", "input", "text", "label", "chosen", "rejected", "system"),
        *("tools", "history", "dialogue", "summary", "role", "content", "tool_calls", "function", "name"),
        *("arguments", "weight", "type", "from", "value", "other"),
    ]
)
WORDS = st.sampled_from(
    ["", " ", "a", "a b", "user", "assistant", "tool", "system", "[{'", "[]", "Human: a\n\nAssistant:"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.lists(
            st.fixed_dictionaries({"role": WORDS, "content": inner}, optional={"tool_calls": inner}),
            max_size=4,
        )
        | inner.map(json.dumps)
    ),
    max_leaves=6,
)
NAMES = [
    ("messages",),
    ("prompt", "completion"),
    ("chosen", "rejected"),
    ("prompt", "chosen", "rejected"),
    ("text", "label"),
]
ROWS = st.sampled_from(NAMES).flatmap(
    lambda names: st.fixed_dictionaries(
        dict.fromkeys(names, VALUES), optional=dict.fromkeys(["tools", "history"], VALUES)
    )
)


@pytest.mark.parametrize("task", ["sft", "dpo", "classify"])
@given(rows=st.lists(ROWS | st.dictionaries(KEYS, VALUES, max_size=4), min_size=4, max_size=8))
def test_any_row_gives_examples_or_is_accounted_for(tokenizer, task, rows):
    good = {"prompt": Q, "chosen": A, "rejected": "No.", "label": "a"}
    encoded = Outcome(tokenizer, [good, *rows], task, max_length=64).encoded
    dropped = {row for row, kind in encoded.remarks if kind in ("dropped", "unlabelled")}
    assert {*encoded.rows.tolist(), *dict(encoded.skipped), *dropped} == set(range(len(rows) + 1))


def test_braces_in_the_data_are_data(tokenizer):
    row = {"q": "What is {a}?", "a": "A slot: {0} or {{x}}."}
    got = Outcome(tokenizer, [row], prompt='{{Q}} {"ask": "{q}"}', completion="{a}")
    assert got.texts == [chatml(tokenizer, [user('{Q} {"ask": "What is {a}?"}'), assistant(row["a"])])]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"x": {"ask": Q, "replies": [A, "no"]}}, {"prompt": "{x.ask}", "completion": "{x.replies[0]}"}),
        ({"x": json.dumps([{"t": Q}, {"t": A}])}, {"prompt": "{x[0].t}", "completion": "{x[-1].t}"}),
        ({"Die Frage": Q, "a.b": A}, {"prompt": "{die frage}", "completion": "{a.b}"}),
        ({"Frage": Q, "Antwort": A}, {"prompt": "Frage", "completion": "Antwort"}),
        ({"Frage": Q, "answer": A}, {"prompt": "{Frage}"}),
        ({"question": Q, "answer": "no", "Antwort": A}, {"completion": "{Antwort}"}),
        ({"x": Q, "y": A}, {"text": "{x}", "label": "{y}"}),
        ({"x": {"log": CHAT}, "y": CHAT[:1]}, {"prompt": "{x.log}"}),
        ({"messages": [user("no"), assistant("no")], "x": Q, "y": A}, {"prompt": "{x}", "completion": "{y}"}),
    ],
)
def test_templates_reach_inside_and_win_over_names(tokenizer, row, keys):
    assert Outcome(tokenizer, [row], **keys).texts == [chatml(tokenizer, CHAT)]


def test_a_template_whose_values_are_all_empty_makes_a_bad_row(tokenizer):
    rows = [{"q": Q, "c": None, "a": A}, {"q": "", "c": None, "a": A}, {"q": Q, "a": A}]
    got = Outcome(tokenizer, rows, prompt="Q: {q}{c}", completion="{a}")
    assert got.skipped == {1: 'the prompt "Q: {q}{c}" is empty', 2: "it has no {c}"}


@pytest.mark.parametrize(
    ("row", "keys", "said"),
    [
        (
            {"id": 1, "Frage": Q, "Antwort": A},
            {},
            ['"Frage", "Antwort"', '--prompt "{Frage}" --completion "{Antwort}"'],
        ),
        ({"prompt": Q, "Antwort": A}, {}, ["no completion column", '--completion "{Antwort}"']),
        ({"prompt": Q}, {}, ["no completion column"]),
        ({"Frage": Q, "Antwort": A}, {"prompt": "{Frage}"}, ["no completion column", '"{Antwort}"']),
        ({"item": {"ask": Q, "replies": [A]}}, {}, ['"{item.ask}"', '"{item.replies[0]}"']),
        ({"question": Q, "answer": A}, {"prompt": "{questoin}"}, ["{questoin}", 'Did you mean "question"']),
        ({"prompt": Q, "completion": A}, {"group": "customer"}, ["group", "{customer}"]),
        ({"id": 1, "role": "user", "text": Q}, {}, ["one message", "conversation: id"]),
        ({"prompt": Q, "completion": A}, {"task": "dpo"}, ["no chosen or rejected column"]),
        ({"text": Q, "Klasse": "x"}, {"task": "classify"}, ['--text "{text}" --label "{Klasse}"']),
    ],
)
def test_columns_that_fit_no_shape_are_listed_with_the_flags_to_use(tokenizer, row, keys, said):
    with pytest.raises(InputError, match=r"^rows\.jsonl: ") as raised:
        Outcome(tokenizer, [row], **keys)
    assert [words for words in said if words not in str(raised.value)] == []


NO = "Go away."


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": Q, "chosen": A, "rejected": NO}, {}),
        ({"instruction": Q, "input": "", "output": "unused", "Chosen": A, "Rejected": NO}, {}),
        ({"system": "", "question": Q, "chosen_response": A, "rejected_response": NO}, {}),
        ({"prompt": [user(Q)], "chosen": [assistant(A)], "rejected": [assistant(NO)]}, {}),
        ({"chosen": CHAT, "rejected": [user(Q), assistant(NO)]}, {}),
        ({"chosen": json.dumps(CHAT), "rejected": json.dumps([user(Q), assistant(NO)])}, {}),
        ({"prompt": Q, "chosen": CHAT, "rejected": [user(Q), assistant(NO)], "messages": CHAT}, {}),
        ({"messages": CHAT, "chosen": CHAT, "rejected": [user(Q), assistant(NO)]}, {}),
        (
            {
                "conversations": [{"from": "human", "value": Q}],
                "chosen": {"from": "gpt", "value": A},
                "rejected": NO,
            },
            {},
        ),
        (
            {
                "input": {"messages": [user(Q)]},
                "preferred_output": CHAT[1:],
                "non_preferred_output": [assistant(NO)],
            },
            {},
        ),
        (
            {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}", "rejected": f"\n\nHuman: {Q}\n\nAssistant: {NO}"},
            {},
        ),
        ({"prompt": f"\n\nHuman: {Q}\n\nAssistant:", "chosen": A, "rejected": NO}, {}),
        ({"chosen": f"{Q} {A}", "rejected": f"{Q} {NO}"}, {}),
        ({"x": Q, "y": [A, NO]}, {"prompt": "{x}", "chosen": "{y[0]}", "rejected": "{y[1]}"}),
    ],
)
def test_every_form_of_a_preference_pair_gives_the_same_example(tokenizer, row, keys):
    got = Outcome(tokenizer, [row], "dpo", **keys)
    rejected = got.examples[0].rejected
    assert got.texts == [chatml(tokenizer, CHAT)]
    assert tokenizer.decode(rejected.ids) == chatml(tokenizer, [user(Q), assistant(NO)])
    assert (got.trained, got.runs(rejected)) == ([[A + END]], [NO + END])
    assert got.groups == Outcome(tokenizer, [{"prompt": Q, "completion": A}]).groups


def test_answers_that_both_sides_of_a_pair_share_are_not_trained(tokenizer):
    history = [user("Hello"), assistant("Ahoy"), user(Q)]
    got = Outcome(
        tokenizer, [{"chosen": [*history, assistant(A)], "rejected": [*history, assistant(NO)]}], "dpo"
    )
    assert got.trained == [[A + END]]


def test_pairs_that_teach_nothing_are_bad_rows(tokenizer):
    rows = [
        {"prompt": Q, "chosen": A, "rejected": A},
        {"prompt": Q, "chosen": A, "rejected": ""},
        {"chosen": CHAT, "rejected": [user("Other?"), assistant(NO)]},
        {"chosen": [], "rejected": []},
    ]
    got = Outcome(tokenizer, rows, "dpo")
    assert [got.skipped[index] for index in range(3)] == [
        "chosen and rejected are equal",
        "the answer is empty",
        "chosen and rejected answer different prompts",
    ]
    assert len(got.skipped) == len(rows)


@pytest.mark.parametrize("name", ["label", "Category", "CLASS", "intent"])
def test_labels_are_found_under_their_usual_names_and_stay_text(tokenizer, name):
    rows = [{"text": Q, name: label} for label in ("007", 0, " a ", None, ["a", "b"])]
    got = Outcome(tokenizer, rows, "classify")
    assert [example.label for example in got.examples] == ["007", "0", "a"]
    assert (got.texts, got.trained, list(got.skipped)) == ([Q] * 3, [[]] * 3, [3, 4])


@pytest.mark.parametrize("order", [1, -1])
def test_with_no_header_the_column_with_fewer_values_is_the_label(tokenizer, order):
    rows = [
        dict(zip(["column1", "column2"], [f"Text {i}", "ab"[i % 2]][::order], strict=True)) for i in range(4)
    ]
    assert Outcome(tokenizer, rows, "classify").encoded.labels == list("abab")


def test_a_group_key_replaces_the_prompt(tokenizer):
    rows = [{"prompt": f"{Q} {i}", "completion": A, "who": {"id": i // 2}} for i in range(4)]
    for group in ("who", "{who.id}", "who.id"):
        a, b, c, d = Outcome(tokenizer, rows, group=group).groups
        assert a == b != c == d


def test_a_joined_conversation_takes_its_group_from_its_messages(tokenizer):
    rows = [{"messages": [user(f"{Q} {i}") | {"who": "Ann"}, CHAT[1]], "chat": i} for i in range(2)]
    assert len(set(Outcome(tokenizer, rows, conversation="chat", group="who").groups)) == 1


def test_prompts_differ_in_group_by_their_words_alone(tokenizer):
    twins = ["a\nb", " a\r\nb\n", "A  b?", "ａ b。", "a, b …"]
    others = ["a c", "1.5 + 2", "15 + 2", "15 - 2"]
    groups = Outcome(tokenizer, [{"prompt": p, "completion": A} for p in twins + others]).groups
    assert len(set(groups[: len(twins)])) == 1 and len(set(groups)) == 1 + len(others)


def test_under_one_fixed_prompt_the_answers_decide_the_split(tokenizer):
    got = Outcome(tokenizer, [{"poem": "Roses"}, {"poem": "Violets"}], prompt="Write.", completion="{poem}")
    assert len(set(got.groups)) == 2


def test_the_likely_kind_follows_the_columns():
    source = Source(path="rows.jsonl")
    names = [
        ("text", "intent"),
        ("prompt", "chosen", "rejected"),
        ("prompt", "response", "category"),
        ("text",),
    ]
    assert [likely_kind(source, [dict.fromkeys(row, "x")]) for row in names] == [
        "classify",
        "dpo",
        "sft",
        "sft",
    ]


def test_readers_can_ask_about_column_names():
    assert [is_known_column(name) for name in (" ANSWER", "Which ferry?", "column1")] == [True, False, False]
    assert conversation_column(["Conversation ID", "role", "content"]) == "Conversation ID"
    assert conversation_column(["conversation_id", "prompt", "text"]) is None


def test_each_json_example_in_the_manual_gives_an_example(tokenizer):
    manual = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    manual = manual.partition("### Several labels")[0]  # tests/tasks has the rest.
    rows = [json.loads(block) for block in re.findall(r"```json\n(.*?)```", manual, re.DOTALL)]
    assert len(rows) > 5
    assert [len(Outcome(tokenizer, [row]).examples) for row in rows] == [1] * len(rows)


def test_no_part_of_a_prompt_is_left_out(tokenizer):
    got = Outcome(tokenizer, [{"instruction": "Say.", "context": "Facts.", "question": Q, "answer": A}])
    assert got.texts == [chatml(tokenizer, [user(f"Say.\n\nFacts.\n\n{Q}"), assistant(A)])]


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"column1": "Shorten.", "column2": "starboard", "column3": "Stbd."}, "sft"),
        ({"column1": "0", "Frage": Q, "label": "ferry"}, "classify"),
    ],
)
def test_a_nameless_column_among_others_is_not_guessed_at(tokenizer, row, task):
    with pytest.raises(InputError, match="column among"):
        Outcome(tokenizer, [row], task)


def test_chats_of_anthropic_and_gemini_equal_openais(tokenizer):
    openai = {"messages": [system("Obey"), user(Q), assistant("", tool_calls=[call()]), result("4"), CHAT[1]]}
    use = {"type": "tool_use", "id": "call00001", "name": "tide", "input": {"port": "Northquay"}}
    answer = {"type": "tool_result", "tool_use_id": "call00001", "content": [{"type": "text", "text": "4"}]}
    function = tool()["function"]
    anthropic = {
        "system": [{"type": "text", "text": "Obey"}],
        "tools": [{"name": "tide", "description": "Looks up.", "input_schema": function["parameters"]}],
        "messages": [user(Q), assistant([use]), user([answer]), CHAT[1]],
    }
    first, second = Outcome(tokenizer, [openai | {"tools": [tool()]}, anthropic]).texts
    assert first == second
    contents = [{"role": role, "parts": [{"text": text}]} for role, text in (("user", Q), ("model", A))]
    gemini = {"systemInstruction": {"parts": [{"text": "Obey"}]}, "contents": contents}
    assert Outcome(tokenizer, [gemini]).texts == [chatml(tokenizer, [system("Obey"), *CHAT])]


@pytest.mark.parametrize("key", ["weight", "train", "training", "loss"])
def test_the_usual_keys_switch_a_turn_off(tokenizer, key):
    messages = [user(Q), assistant("Wrong.", **{key: False}), *CHAT]
    assert Outcome(tokenizer, [{"messages": messages}]).trained == [[A + END]]


@pytest.mark.parametrize(("opening", "count"), [("Hi there!", 2), ("I have a question about my trip.", 20)])
def test_chats_that_open_alike_are_grouped_by_what_is_asked_next(tokenizer, opening, count):
    asked = [[user(f"{Q} {i}"), assistant(A)] for i in range(count)]
    chats = Outcome(tokenizer, [{"messages": [user(opening), assistant("Yes?"), *each]} for each in asked])
    assert chats.groups == Outcome(tokenizer, [{"messages": each} for each in asked]).groups


def test_chats_that_go_on_from_one_question_stay_one_group(tokenizer):
    rows = [
        {"messages": [user(f"{Q} {i // 10}"), assistant(A), user(f"And {i}?"), CHAT[1]]} for i in range(30)
    ]
    assert len(set(Outcome(tokenizer, rows).groups)) == 3
