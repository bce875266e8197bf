import json
import shutil
import sys

import pytest
from encoding import assistant, user
from tiny import colour_rows, write_jsonl

from tunestream.cli import main
from tunestream.config.load import load_study


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, model_folder):
    """In a folder with a model that has no weights."""
    shutil.copytree(model_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "colours.jsonl", colour_rows(50))

    def run(*arguments, status=0):
        capsys.readouterr()
        got = main(list(arguments))
        printed = capsys.readouterr()
        assert got == status, printed.err
        return printed

    return run


@pytest.fixture
def inspect(command):
    return lambda *arguments, **options: command("inspect", "--model", "model", *arguments, **options)


def lines(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def test_json_gives_each_example_in_file_order_as_the_model_gets_it(inspect, tmp_path, tokenizer):
    messages = [user("One\u2028?"), assistant("Yes ."), user("Two?"), assistant("No.")]
    (tmp_path / "chats.jsonl").write_text("not json\n" + json.dumps({"messages": messages}) + "\n")
    printed = inspect("--data", "chats.jsonl", "--data", "colours.jsonl", "--json")
    first, *rest = lines(printed)
    assert list(first) == ["source", "row", "split", "input_ids", "labels", "text", "trained"]
    assert (first["source"], first["row"]) == ("chats", 2)
    assert first["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
    assert first["text"] == tokenizer.apply_chat_template(messages, tokenize=False)
    assert first["trained"] == ["Yes .<|im_end|>", "No.<|im_end|>"]
    assert all(
        label in (-100, token) for label, token in zip(first["labels"], first["input_ids"], strict=True)
    )
    assert tokenizer.decode([label for label in first["labels"] if label != -100]) == "".join(
        first["trained"]
    )
    assert [example["row"] for example in rest] == list(range(1, 51))
    assert {example["split"] for example in rest} == {"train", "validation", "test"}
    assert "chats.jsonl:1" in printed.err


def test_rows_limits_each_source(inspect, tmp_path):
    write_jsonl(tmp_path / "dev.jsonl", colour_rows(5, seed=1))
    got = lines(inspect("--data", "colours.jsonl", "--validation", "dev.jsonl", "--rows", "2", "--json"))
    assert [(example["source"], example["row"]) for example in got] == [
        ("colours", 1),
        ("colours", 2),
        ("dev", 1),
        ("dev", 2),
    ]
    assert got[-1]["split"] == "validation"
    assert "--rows" in inspect("--data", "colours.jsonl", "--rows", "some", status=2).err


def test_json_for_dpo_and_classify_has_their_own_keys(inspect, tmp_path):
    write_jsonl(
        tmp_path / "both.jsonl", [{"prompt": "Go", "chosen": "Yes", "rejected": "No", "label": "007"}]
    )
    (pair,) = lines(inspect("--data", "both.jsonl", "--task", "dpo", "--json"))
    assert list(pair) == ["source", "row", "split", "chosen", "rejected"]
    assert list(pair["rejected"]) == ["input_ids", "labels", "text", "trained"]
    assert (pair["chosen"]["trained"], pair["rejected"]["trained"]) == (["Yes<|im_end|>"], ["No<|im_end|>"])
    (tmp_path / "labels.csv").write_text("text,label\nGo,007\nStop,b\n")
    labelled = lines(inspect("--data", "labels.csv", "--task", "classify", "--json"))[0]
    assert list(labelled) == ["source", "row", "split", "input_ids", "label", "text"]
    assert (labelled["text"], labelled["label"]) == ("Go", "007")


def test_equal_prompts_share_a_split_across_sources_and_shapes(inspect, tmp_path):
    chats = [
        {"messages": [user(row["prompt"]), assistant("Other.")], "system": "Obey"} for row in colour_rows(50)
    ]
    write_jsonl(tmp_path / "chats.jsonl", chats)
    splits = [
        example["split"]
        for example in lines(inspect("--data", "colours.jsonl", "--data", "chats.jsonl", "--json"))
    ]
    assert splits[:50] == splits[50:]
    assert len(set(splits)) == 3


def test_a_text_file_is_running_text_held_out_by_passage(inspect, tmp_path):
    text = "".join(f"Paragraph {i} starts here\nand ends here.\n\n" for i in range(900))
    (tmp_path / "book.txt").write_text(text)
    got = lines(inspect("--data", "book.txt", "train.max_length=256", "--json"))
    assert "".join(example["text"] for example in got) == text + "<|im_end|>"
    assert all(example["text"].startswith("Paragraph") for example in got)
    assert {example["split"] for example in got} == {"train", "validation", "test"}


def test_rows_of_one_message_each_are_joined_by_the_conversation_key(command, tmp_path):
    (tmp_path / "log.csv").write_text(
        "ticket,Role,Text\n7,User,One?\n8,user,Two?\n7,Agent,Yes.\n8,assistant,No.\n"
    )
    (tmp_path / "s.yaml").write_text(
        "model: model\ndata: {path: log.csv, conversation: ticket, system: Obey}"
    )
    got = lines(command("inspect", "s.yaml", "--json"))
    assert [example["trained"] for example in got] == [["Yes.<|im_end|>"], ["No.<|im_end|>"]]
    assert all(words in got[0]["text"] for words in ("Obey", "One?"))


def test_people_see_format_shape_lengths_splits_shares_and_what_was_skipped(inspect, tmp_path):
    rows = ["Question;Answer", "Red?;[bold]Yes \x1b[2J", "Blue?;", f"Long?;{'y' * 2000}"]
    (tmp_path / "sheet.csv").write_text("\n".join(rows))
    printed = inspect("--data", "sheet.csv", "--data", "colours.jsonl")
    wanted = [
        "CSV, semicolons",
        'prompt "Question", completion "Answer"',
        "3 rows, 2 examples",
        "to 1,024 tokens",
        "splits   train ",
        "% of the tokens in a run",
        "1 bad row",
        "1 example cut short by max_length",
        "assistant\n⟦[bold]Yes \\x1b[2J<|im_end|>⟧",
        "characters ...]",
        "colours, row 3",
    ]
    assert [words for words in wanted if words not in printed.out] == []
    assert "colours, row 4" not in printed.out
    assert "sheet.csv:3" in printed.err
    assert "characters ...]" not in inspect("--data", "sheet.csv", "--rows", "all").out


def test_a_terminal_that_knows_only_ascii_still_shows_the_marks(inspect, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "one.jsonl", [{"prompt": "Go", "completion": "Früh"}])
    with open(tmp_path / "shown", "w", encoding="ascii") as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", shown)
        inspect("--data", "one.jsonl")
    assert "[[Fr\\xfch<|im_end|>]]" in (tmp_path / "shown").read_text()


def test_init_writes_what_it_found_and_the_file_gives_the_same_examples(command, inspect, tmp_path):
    printed = command("init", "--model", "model", "--data", "colours.jsonl")
    assert printed.out == (tmp_path / "study.yaml").read_text()
    wanted = ["- path: colours.jsonl", "# Format: JSON Lines", 'prompt "prompt"', "50 examples", "task: sft"]
    assert [words for words in wanted if words not in printed.out] == []
    assert command("inspect", "study.yaml", "--json").out == inspect("--data", "colours.jsonl", "--json").out


@pytest.mark.parametrize(
    ("row", "task"),
    [({"text": "Go", "intent": "a"}, "classify"), ({"prompt": "Go", "chosen": "a", "rejected": "b"}, "dpo")],
)
def test_init_takes_the_task_from_the_data_unless_told(command, tmp_path, row, task):
    write_jsonl(tmp_path / "rows.jsonl", [row])
    command("init", "--data", "rows.jsonl")
    assert load_study("study.yaml").task == task
    command("init", "--data", "rows.jsonl", "--task", "sft", "--force")
    assert load_study("study.yaml").task == "sft"


def test_init_offers_templates_for_unknown_columns(command, tmp_path):
    (tmp_path / "de.csv").write_text("Frage,Antwort\nWer da?,Gut Freund.\n")
    printed = command("init", "--model", "model", "--data", "de.csv")
    assert "uncomment" in printed.err
    uncommented = printed.out.replace("# prompt:", "prompt:").replace("# completion:", "completion:")
    (tmp_path / "study.yaml").write_text(uncommented)
    assert lines(command("inspect", "study.yaml", "--json"))[0]["trained"] == ["Gut Freund.<|im_end|>"]


def test_every_commented_setting_that_init_writes_is_valid(command, tmp_path):
    written = command("init").out
    settings = ("validation", "test", "prompt", "completion", "length", "max_length", "search", "out", "  l")
    for setting in settings:
        assert f"# {setting}" in written
        written = written.replace(f"# {setting}", setting)
    (tmp_path / "study.yaml").write_text(written)
    study = load_study("study.yaml")
    assert (study.data[0].prompt, study.search["lora_rank"]) == ("{question}", [8, 16, 64])


def test_init_names_odd_paths_from_the_study_file(command, tmp_path):
    odd = write_jsonl(tmp_path / "a #1: [x].jsonl", colour_rows(3))
    command(
        "init", "--data", odd.name, "--data", "col*.jsonl", "--prompt", 'Q: "{prompt}"\n', "--to", "in/s.yaml"
    )
    study = load_study("in/s.yaml")
    assert [source.path for source in study.data] == [str(odd), str(tmp_path / "col*.jsonl")]
    assert study.data[0].prompt == 'Q: "{prompt}"\n'


def test_init_replaces_no_file_and_leaves_none_behind_after_a_fault(command, tmp_path):
    assert "missing.jsonl" in command("init", "--data", "missing.jsonl", status=2).err
    assert not (tmp_path / "study.yaml").exists()
    (tmp_path / "study.yaml").write_text("mine")
    assert "--force" in command("init", status=2).err
    assert (tmp_path / "study.yaml").read_text() == "mine"
