"""What rows mean: nothing that they hold is lost in silence, and nothing marked as wrong is learned."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
from encoding import Outcome, assistant, system, user, with_template
from tiny import CHATML, tiny_tokenizer, write_jsonl
from tokenizers.processors import TemplateProcessing

from tunestream.cli import main
from tunestream.errors import InputError
from tunestream.text import remarks

END = "<|im_end|>"
LLAMA = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
MISTRAL = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def chat(*messages):
    return {"messages": list(messages)}


def asked(outcome, index=0):
    return re.search(r"user\n(.*?)<\|im_end", outcome.texts[index], re.S)[1]


@pytest.fixture
def inspect(model_folder, tmp_path, capsys):
    def run(rows, *words, as_study=False):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        study = ["--model", str(model_folder), "--data", str(data)]
        if as_study:
            (tmp_path / "study.yaml").write_text(json.dumps({"model": study[1], "data": study[3]}))
            study = [str(tmp_path / "study.yaml")]
        status = main(["inspect", *study, *words, "--json"])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.mark.parametrize(
    "columns",
    [
        {"A": "oar", "B": "keel", "C": "mast", "answer": "B"},
        {"option_a": "oar", "option_b": "keel", "option_c": "mast", "option_d": "", "answer": "B"},
        {"opa": "oar", "opb": "keel", "opc": "mast", "cop": 1},
        {"choice1": "oar", "choice2": "keel", "choice3": "mast", "label": "2"},
        {"choices": ["oar", "keel", "mast"], "answer": 1},
        {"choices": "['oar', 'keel', 'mast']", "answer": "1"},
        {"endings": ["oar", "keel", "mast"], "label": 1},
        {"options": ["A. oar", "B. keel", "C. mast"], "correct": "B"},
        {"options": {"A": "oar", "B": "keel", "C": "mast"}, "answer": "B"},
        {"choices": {"text": ["oar", "keel", "mast"], "label": ["A", "B", "C"]}, "answerKey": "B"},
        {
            "choices": [{"label": k, "text": v} for k, v in zip("ABC", ["oar", "keel", "mast"], strict=True)],
            "answer": "B",
        },
    ],
)
def test_choices_are_shown_and_the_answer_is_a_letter(tokenizer, columns):
    outcome = Outcome(tokenizer, [{"question": "Which is lowest?", **columns}])
    assert asked(outcome) == "Which is lowest?\n\nA. oar\nB. keel\nC. mast"
    assert outcome.trained == [["B" + END]]


@pytest.mark.parametrize(
    ("answers", "trained"), [([0, 1], "AB"), ([1, 2], "AB"), (["7", "1"], "71"), ([1, 1], "BB")]
)
def test_the_first_rows_show_how_choices_are_counted(tokenizer, answers, trained):
    rows = [
        {"question": "Which?", "choices": ["7", "1"] if "7" in answers else ["x", "y"], "answer": a}
        for a in answers
    ]
    assert Outcome(tokenizer, rows).trained == [[letter + END] for letter in trained]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "First.", "text": "Second.", "output": "yes"},
        {"question": "First.", "contexts": ["Second."], "answer": "yes"},
        {"question": "First.", "sentence": "Second.", "label": "yes"},
        {"question": "First.", "passage": "Second.", "label": "yes"},
        {"premise": "First.", "hypothesis": "Second.", "label": "yes"},
        {"sentence1": "First.", "sentence2": "Second.", "label": "yes"},
    ],
)
def test_a_second_text_follows_the_prompt(tokenizer, row):
    outcome = Outcome(tokenizer, [row])
    assert (asked(outcome), outcome.trained) == ("First.\n\nSecond.", [["yes" + END]])


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Ask.", "output": "Told.", "text": "### Task: Ask. ### Response: Told.", "id": 7},
        {"instruction": "Ask.", "output": "Told.", "options": {"temperature": 1}, "label": "maths"},
        {"instruction": "Ask.", "output": "Told.", "label": True},
        chat(user("Ask."), assistant("Told.", loss_weight=1.0, masked=False)) | {"rejected_response": "No."},
    ],
)
def test_rows_that_were_read_right_keep_their_tokens(tokenizer, row):
    outcome = Outcome(tokenizer, [row])
    assert (asked(outcome), outcome.trained) == ("Ask.", [["Told." + END]])


@pytest.mark.parametrize("lengths", [(3, 4), (30, 4), (4, 30), (30, 31), (31, 30), (30, 30)])
@pytest.mark.parametrize("max_length", [20, 21])
def test_a_pair_to_classify_has_the_tokenizers_own_form(lengths, max_length):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "C $A S", "C $A S $B:1 S:1", special_tokens=[("C", 1), ("S", 2)]
    )
    first, second = "x" * lengths[0], "z" * lengths[1]
    outcome = Outcome(
        tokenizer, [{"premise": first, "hypothesis": second, "label": 0}], "classify", max_length
    )
    assert outcome.ids == [tokenizer(first, second, truncation=True, max_length=max_length)["input_ids"]]


@pytest.mark.parametrize(
    "answers",
    [
        [{"text": "at dawn", "answer_start": 3}, {"text": "dawn", "answer_start": 6}],
        '[{"text": "at dawn", "answer_start": 3}]',
        {"text": ["at dawn"], "answer_start": [3], "answer_end": [10]},
    ],
)
def test_an_answer_span_is_trained_as_its_text(tokenizer, answers):
    rows = [{"question": "When?", "context": "Up at dawn.", "answers": each} for each in (answers, [])]
    outcome = Outcome(tokenizer, rows)
    assert outcome.trained == [["at dawn" + END]] and "empty" in outcome.skipped[1]


def test_a_system_prompt_inside_a_turn_is_read(tokenizer):
    row = {"conversation": [{"system": "Be brief.", "input": "Pier?", "output": "Nine."}]}
    assert (
        Outcome(tokenizer, [row]).ids
        == Outcome(tokenizer, [chat(system("Be brief."), user("Pier?"), assistant("Nine."))]).ids
    )


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("kto_tag", "True", "False"),
        ("rating", 1, 0),
        ("label", "thumbs_up", "thumbs_down"),
        ("feedback", "Positive", "Negative"),
        ("user_feedback", "Loved it", "👎"),
    ],
)
@pytest.mark.parametrize("as_chat", [False, True])
def test_an_answer_rated_as_bad_is_left_out_and_is_no_bad_row(tokenizer, column, good, bad, as_chat):
    def row(answer, rating):
        said = (
            chat(user("Pier?"), assistant(answer)) if as_chat else {"prompt": "Pier?", "completion": answer}
        )
        return said | {column: rating}

    outcome = Outcome(tokenizer, [row("Go away.", bad), row("Nine.", good)])
    assert (outcome.trained, outcome.skipped) == ([["Nine." + END]], {})
    assert outcome.remarks == {remarks.RATED_BAD: 1}


@pytest.mark.parametrize("labels", [(0, 1), ("no", "yes"), (-1, 1), ("negative", "positive")])
def test_a_label_that_sorts_the_rows_costs_none(tokenizer, labels):
    outcome = Outcome(tokenizer, [{"question": "Kind?", "answer": "Hm.", "label": label} for label in labels])
    assert len(outcome.examples) == 2 and not outcome.remarks


@pytest.mark.parametrize(
    ("answer", "labels"), [("completion", (1, 0)), ("answer", (True, False)), ("output", ("good", "bad"))]
)
def test_a_label_that_may_be_a_rating_is_asked_about(tokenizer, answer, labels):
    def rows(name):
        return [{"prompt": "Kind?", answer: "Hm.", name: label} for label in labels]

    with pytest.raises(InputError, match='rename it to "rating"'):
        Outcome(tokenizer, rows("label"))
    assert [len(Outcome(tokenizer, rows(name)).examples) for name in ("rating", "topic")] == [1, 2]


def test_a_row_that_lacks_a_column_named_without_braces_is_bad(tokenizer):
    outcome = Outcome(tokenizer, [{"Frage": "Pier?", "answer": "Nine."}, {"answer": "Ten."}], prompt="Frage")
    assert (outcome.trained, outcome.skipped) == ([["Nine." + END]], {1: "it has no {Frage}"})


@pytest.mark.parametrize("column", ["images", "image_url"])
def test_an_answer_about_an_image_is_left_out_unless_the_prompt_is_named(tokenizer, column):
    rows = [chat(user("Bird?"), assistant("A heron.")) | {column: each} for each in (["1.jpg"], [])]
    outcome = Outcome(tokenizer, rows)
    assert (outcome.encoded.rows.tolist(), outcome.remarks) == ([1], {remarks.MEDIA: 1})
    assert len(Outcome(tokenizer, rows, prompt="{messages}").examples) == 2


def test_a_ranking_is_not_trained_as_a_list_unasked(tokenizer):
    rows = [{"instruction": "Pier?", "output": ["Nine.", "No."]}]
    with pytest.raises(InputError, match=r'--completion "\{output\[0\]\}"'):
        Outcome(tokenizer, rows)
    assert Outcome(tokenizer, rows, completion="{output[0]}").trained == [["Nine." + END]]
    assert Outcome(tokenizer, rows, completion="{output}").trained == [['["Nine.", "No."]' + END]]


@pytest.mark.parametrize(
    "mark", [{"masked": True}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"trainable": False}]
)
def test_a_masked_turn_is_seen_and_not_trained(tokenizer, mark):
    masked = [user("Pier?"), assistant("Wrong.", **mark)]
    outcome = Outcome(tokenizer, [chat(*masked, user("Again?"), assistant("Nine.")), chat(*masked)])
    assert "Wrong." in outcome.texts[0] and outcome.trained == [["Nine." + END]]
    assert (outcome.skipped, outcome.remarks) == ({}, {remarks.ALL_MASKED: 1})


def parts(key="text", **mark):
    return [
        {"type": "text", key: "It is"},
        {"type": "text", key: " red.", **mark},
        {"type": "text", key: " No: blue."},
    ]


@pytest.mark.parametrize(
    "answer",
    [
        assistant(parts(train=False)),
        assistant(parts("value", weight=0)),
        assistant(parts("content"), masked=[False, True, False]),
        assistant(
            "It is red. No: blue.",
            train_detail=[
                {"begin_offset": 0, "end_offset": 5, "train": True},
                {"begin_offset": 6, "end_offset": 9, "train": False},
                {"begin_offset": 10, "end_offset": 19, "train": True},
            ],
        ),
    ],
)
def test_a_masked_part_is_seen_and_not_trained(tokenizer, answer):
    outcome = Outcome(tokenizer, [chat(user("Colour?"), answer)])
    assert "It is red. No: blue." in outcome.texts[0] and outcome.trained == [["It is", " No: blue." + END]]


def test_segments_are_trained_by_their_labels(tokenizer):
    texts = {"Hello ": False, "blue.": True, " Again:": False, " green": True}
    outcome = Outcome(tokenizer, [{"segments": [{"text": t, "label": label} for t, label in texts.items()]}])
    assert outcome.texts == ["Hello blue. Again: green" + END]
    assert outcome.trained == [[" blue.", " green" + END]]


@pytest.mark.parametrize("template", [None, LLAMA, MISTRAL], ids=["chatml", "llama", "mistral"])
@pytest.mark.parametrize(
    "history", [[], [user("Port?"), assistant("Quay.", weight=0)], [system("Be brief.")]]
)
def test_a_row_that_holds_the_markup_is_not_wrapped_twice(tokenizer, template, history):
    tokenizer = with_template(tokenizer, template or tokenizer.chat_template)
    messages = [*history, user("Pier?"), assistant("Nine.")]
    prompt = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    answer = tokenizer.apply_chat_template(messages, tokenize=False).removeprefix(prompt)
    clean = Outcome(tokenizer, [chat(*messages)])
    for completion in (answer, "Nine."):
        outcome = Outcome(tokenizer, [{"prompt": prompt, "completion": completion}])
        assert (outcome.texts, outcome.trained) == (clean.texts, clean.trained)
    pair = Outcome(tokenizer, [{"prompt": prompt, "chosen": answer, "rejected": "No."}], "dpo")
    assert (pair.texts, pair.trained) == (clean.texts, clean.trained)


def test_markup_is_found_where_the_bos_opens_every_turn():
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    row = {"prompt": f"<|im_start|>user\nPier?{END}\n<|im_start|>assistant\n", "completion": "Nine."}
    assert asked(Outcome(tokenizer, [row])) == "Pier?"


def test_plain_headers_are_markup_only_around_a_whole_prompt():
    prompts = ["User:\nPier?\n\nAssistant:\n", "User: Pier?\nAssistant: Nine.\nIs that polite?"]
    outcome = Outcome(tiny_tokenizer(None), [{"prompt": prompt, "completion": "Yes."} for prompt in prompts])
    assert [text.partition("Yes.")[0] for text in outcome.texts] == [
        prompts[0],
        f"User:\n{prompts[1]}\n\nAssistant:\n",
    ]


def test_a_text_gets_no_second_end_and_a_prompt_in_another_template_is_a_bad_row(tokenizer):
    assert Outcome(tokenizer, [{"text": f"The tide turned.{END}\n"}]).texts == ["The tide turned." + END]
    outcome = Outcome(tokenizer, [{"prompt": "[INST] Pier? [/INST]", "completion": "Nine."}])
    assert "another model's chat template" in outcome.skipped[0]
    outcome = Outcome(tokenizer, [{"prompt": "[INST] means what?", "completion": "A request."}])
    assert asked(outcome) == "[INST] means what?"


def test_a_thought_that_the_prompt_opens_is_not_trained(tokenizer):
    row = {"prompt": "Two sixes?", "completion": "<think>\nAdd.</think>Twelve."}
    outcome = Outcome(with_template(tokenizer, THINKING), [row])
    assert outcome.trained == [["Add.</think>Twelve." + END]]


@pytest.mark.parametrize(
    "row",
    [
        chat(user("Pier?"), assistant("Nine.")) | {"rejected_response": "No."},
        chat(user("Pier?"), assistant("Nine.")) | {"rejected_messages": [user("Pier?"), assistant("No.")]},
        {
            "chosen_messages": [user("Pier?"), assistant("Nine.")],
            "rejected_messages": [user("Pier?"), assistant("No.")],
        },
        {"query": "Pier?", "response": "Nine.", "rejected_response": "No."},
        {"instruction": "Pier?", "input": "", "output": ["Nine.", "No."]},
    ],
)
def test_pairs_of_other_trainers_are_read(tokenizer, row):
    outcome = Outcome(tokenizer, [row], "dpo")
    assert (asked(outcome), outcome.trained) == ("Pier?", [["Nine." + END]])
    assert outcome.runs(outcome.examples[0].rejected) == ["No." + END]


@pytest.mark.parametrize(
    ("prompt", "better", "worse"),
    [
        ("船は何時ですか？", "朝八時です。", "朝は嫌です。"),
        ("用 Python 怎么写？", "这样。", "别问。"),
        ("เรือออกกี่โมง", "แปด", "ไม่"),
    ],
)
def test_whole_texts_without_spaces_are_split_after_the_prompt(tokenizer, prompt, better, worse):
    outcome = Outcome(tokenizer, [{"chosen": prompt + better, "rejected": prompt + worse}], "dpo")
    assert (asked(outcome), outcome.trained) == (prompt, [[better + END]])


@pytest.mark.parametrize("question", [None, "", " ", []])
def test_an_empty_question_is_a_bad_row(tokenizer, question):
    outcome = Outcome(
        tokenizer, [chat(user(question), assistant("Nine.")), chat(user("Pier?"), assistant("Ten."))]
    )
    assert "question" in outcome.skipped[0] and outcome.trained == [["Ten." + END]]


@pytest.mark.parametrize("as_study", [False, True])
@pytest.mark.parametrize(
    ("row", "task", "flags"),
    [
        ({"question": "Pier?", "answer": "KEPT"}, "sft", ["--prompt", "{question} {hint}"]),
        ({"question": "Pier?", "A": "KEPT", "B": "Ten", "answer": "A"}, "sft", ["--system", "{hint}"]),
        ({"text": "KEPT words"}, "sft", ["--text", "{hint} {text}"]),
        (chat(user("Pier?"), assistant("KEPT")), "sft", ["--system", "{hint}"]),
        ({"prompt": "KEPT", "chosen": "Nine.", "rejected": "No."}, "dpo", ["--prompt", "{prompt} {hint}"]),
        ({"text": "KEPT", "label": "x"}, "classify", ["--text", "{text} {hint}"]),
    ],
)
def test_an_unused_column_is_named_until_a_template_uses_it(inspect, row, task, flags, as_study):
    rows = [row | {"hint": "LOST", "id": 1, "notes": None}]
    status, examples, said = inspect(rows, "--task", task, as_study=as_study)
    assert status == 0 and "LOST" not in str(examples) and '"id"' not in said and "notes" not in said
    assert 'unused column "hint"' in said and flags[0] in said
    status, examples, said = inspect(rows, "--task", task, *flags, as_study=as_study)
    assert status == 0 and "LOST" in str(examples) and "KEPT" in str(examples) and "unused" not in said


@pytest.mark.parametrize(
    ("row", "task", "wanted"),
    [
        (
            {"row_id": "a b", "ask": "Which pier?", "told": "Pier nine."},
            "sft",
            {"trained": ["Pier nine." + END]},
        ),
        ({"headline": "Ferry late", "desk": "news"}, "classify", {"label": "news", "text": "Ferry late"}),
        ({"ask": "Which pier?", "good": "Pier nine.", "poor": "No idea."}, "dpo", {"split": "train"}),
        ({"prompt": "Pier?", "completion": "Nine.", "label": True}, "dpo", {"trained": ["Nine." + END]}),
        ({"id": 1, "role": "user", "content": "Pier?"}, "sft", {"trained": ["Nine." + END]}),
    ],
)
@pytest.mark.parametrize("as_study", [False, True])
def test_the_advice_in_an_error_is_right_when_followed(inspect, row, task, wanted, as_study):
    rows = [row, row | {"role": "assistant", "content": "Nine."}] if "role" in row else [row]
    status, _, said = inspect(rows, "--task", task, as_study=as_study)
    assert status == 2
    advice = shlex.split(re.search(r"--task sft|--(prompt|text) .*|data\.conversation=.*", said)[0])
    status, examples, _ = inspect(rows, "--task", task, *advice, as_study=as_study)
    assert status == 0 and wanted.items() <= examples[0].items()


@pytest.mark.parametrize(
    ("row", "word"),
    [
        ({"text": "A heron stood there.", "images": ["1.jpg"]}, 'unused column "images"'),
        (chat(user("Bird?") | {"attachment": "A note."}, assistant("A heron.")), '"attachment"'),
        (
            chat(user("1?"), assistant("A", reasoning_content="Hm."), user("2?"), assistant("B")),
            "only the answers are trained",
        ),
    ],
)
def test_what_cannot_be_trained_is_warned_of(inspect, row, word):
    status, examples, said = inspect([row])
    assert status == 0 and examples and word in said


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["Positive", "positive", "negative"], '"Positive", "positive" differ only'),
        ([1, "1.0", 0], '"1", "1.0" differ only'),
        (["card arrival", "card_arrival"], "differ only"),
        ([0.5, 1.25, 3], "scores"),
        (["[late dirty]", "[late]"], "lists"),
        (["late;dirty", "late", "dirty"], "lists"),
        ([-1, 0, 1, 2], "unlabelled"),
        ([-1, 1], None),
        (["C", "C++", "C#", "Food, drink"], None),
    ],
)
def test_doubtful_labels_are_warned_of(inspect, labels, words):
    rows = [{"text": f"Note {i}", "label": labels[i % len(labels)]} for i in range(40)]
    status, _, said = inspect(rows, "--task", "classify")
    assert status == 0 and (words in said if words else not said)


def test_every_class_is_held_out_or_named(inspect):
    sizes = {"common": 190, "rare": 4, "rarer": 2, "lone": 1}
    rows = [{"text": f"{label} {i}", "label": label} for label, size in sizes.items() for i in range(size)]
    _, examples, said = inspect(rows, "--task", "classify")
    splits = {label: {e["split"] for e in examples if e["label"] == label} for label in sizes}
    assert splits["common"] == splits["rare"] == {"train", "validation", "test"}
    assert (splits["rarer"], splits["lone"]) == ({"train", "validation"}, {"train"})
    assert '"rarer"' in said and '"lone"' in said and '"rare"' not in said


@pytest.mark.parametrize(
    "name", ["llama3_1", "llama3_2", "cohere2", "glm4moe", "gptoss", "deepseek_r1_distill", "qwen3", "gemma3"]
)
@pytest.mark.parametrize(
    "history", [[], [system("Be brief.")], [user("Port?"), assistant("Quay.", weight=0)]]
)
def test_a_prompt_in_a_real_template_is_not_wrapped_twice(name, history):
    tokenizer = tiny_tokenizer(
        (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    )
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    prompt = tokenizer.apply_chat_template(
        [*history, user("Pier?")], tokenize=False, add_generation_prompt=True
    )
    outcome = Outcome(tokenizer, [{"prompt": prompt, "completion": "Nine."}])
    clean = Outcome(tokenizer, [chat(*history, user("Pier?"), assistant("Nine."))])
    assert (outcome.texts, outcome.trained) == (clean.texts, clean.trained)


@pytest.mark.parametrize(
    "answer",
    [
        assistant(
            [{"type": "thinking", "thinking": "WRONG", "train": False}, {"type": "text", "text": "Nine."}]
        ),
        assistant("Nine.", reasoning_content=[{"text": "WRONG", "train": False}, {"text": " Hm."}]),
    ],
)
def test_masked_reasoning_is_seen_and_not_trained(tokenizer, answer):
    template = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    outcome = Outcome(with_template(tokenizer, template), [chat(user("Pier?"), answer)])
    assert (
        "WRONG" in outcome.texts[0]
        and "WRONG" not in str(outcome.trained)
        and "Nine." in str(outcome.trained)
    )


@pytest.mark.parametrize("stem", ["goal", "ctx", "sentence"])
def test_choices_without_a_question_follow_their_stem(tokenizer, stem):
    outcome = Outcome(
        tokenizer, [{stem: "Tie up.", "sol1": "glue", "sol2": "rope", "label": n} for n in (1, 0)]
    )
    assert (asked(outcome), outcome.trained) == ("Tie up.\n\nA. glue\nB. rope", [["B" + END], ["A" + END]])


@pytest.mark.parametrize(
    ("row", "words", "name"),
    [
        (chat(system("Hi."), user("Pier?"), assistant("Nine.")) | {"context": "A map."}, [], "context"),
        (
            chat(system("Hi."), user("Pier?"), assistant("Nine.")) | {"map": "A map."},
            ["--system", "{map}"],
            "map",
        ),
        ({"prompt": "Pier?", "completion": "Nine.", "rating": 2}, [], "rating"),
        (chat(user("Pier?"), assistant("Nine.")) | {"rejected_response": "No."}, [], "rejected_response"),
        (
            chat(user([{"type": "text", "text": "Pier?", "document": "A map."}]), assistant("Nine.")),
            [],
            "document",
        ),
        (
            chat(user("1?"), assistant("A"), user("2?")) | {"prompt": "2?", "chosen": "B", "rejected": "C"},
            ["--task", "dpo"],
            "messages",
        ),
    ],
)
def test_what_a_shape_leaves_out_is_named(inspect, row, words, name):
    assert re.search(f'unused (column|field) "{name}"', inspect([row], *words)[2])


def test_a_weight_of_0_among_other_weights_and_an_empty_question_beside_a_context_are_left_out(tokenizer):
    rows = [
        {"question": q, "context": "A map.", "answer": f"Pier {w}.", "weight": w}
        for q, w in [("Pier?", 0), ("Pier?", 0.5), ("", 1)]
    ]
    assert Outcome(tokenizer, rows).trained == [["Pier 0.5." + END]]


@pytest.mark.parametrize(
    "row",
    [
        {"segments": [{"label": True, "text": "Hello there"}, {"label": False, "text": " BAD"}]},
        {"conversation": [{"input": "Pier?", "output": "Nine."}, {"input": "Sure?", "output": "Yes."}]},
    ],
)
def test_a_file_of_one_row_is_read_as_a_file_of_two(inspect, row):
    assert [e["text"] for e in inspect([row])[1]] * 2 == [e["text"] for e in inspect([row, row])[1]]
