"""docs/first-study.md, with a tiny model standing in for the Hub's."""

import io
import re
import shlex
from pathlib import Path

from tiny import colour_rows, write_jsonl

GUIDE = Path(__file__).parents[2] / "docs" / "first-study.md"


def test_the_guide_can_be_followed_from_top_to_bottom(model_folder, tmp_path, monkeypatch, command, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, (name, count) in enumerate({"support": 40, "more": 10, "new": 6}.items()):
        rows = [{"question": row["prompt"], "answer": row["completion"]} for row in colour_rows(count, seed)]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    printed, from_python = "", []
    for language, text in re.findall(r"```(\w*)\n(.*?)```", GUIDE.read_text(), re.S):
        if language == "python":
            exec(text, {})
            from_python.append(capsys.readouterr().out)
        if language != "sh":
            continue
        for line in text.replace("EleutherAI/pythia-14m", str(model_folder)).splitlines():
            echo, _, arguments = line.partition("tunestream ")
            monkeypatch.setattr("sys.stdin", io.StringIO("".join(shlex.split(echo)[1:2])))
            printed += command(*shlex.split(arguments))[0]
    assert "that both hold out" in printed and "on 6 examples of new" in printed
    assert len(from_python) == 2 and from_python[1].count("row ") == 5
    for left in ("runs/first/report.html", "support-model/model.safetensors", "runs/plain/best"):
        assert Path(left).exists()
