"""A study doesn't go on once its transform returns other rows."""

import pytest
from studies import small_study

import tunestream
from tunestream import InputError


def test_a_study_is_refused_until_what_its_transform_reads_is_put_back(model_folder, tmp_path, monkeypatch):
    (module := tmp_path / "ends.py").write_text(
        "import os\ndef add(row):\n    return row | {'completion': row['completion'] + os.environ['END']}\n"
    )
    study = small_study(model_folder, tmp_path, budget="1x")
    study["data"] = {"path": study["data"], "transform": f"{module}:add"}
    monkeypatch.setenv("END", " sky")
    first = tunestream.run(study, progress=False)
    monkeypatch.setenv("END", " sea")
    with pytest.raises(InputError, match=r"(?s)transform of colours returns other rows.*start_from="):
        tunestream.run(study, progress=False)
    monkeypatch.setenv("END", " sky")
    assert tunestream.run(study, progress=False).to_dict()["best"] == first.to_dict()["best"]
