from contextlib import closing
from itertools import islice

from tiny import write_jsonl

from tunestream.config.load import load_study
from tunestream.finetune.preparation import open_context
from tunestream.store.folder import StudyFolder


def test_a_short_run_on_a_sorted_file_meets_many_labels_in_every_few_batches(model_folder, tmp_path):
    rows = [{"text": f"row {i}", "label": f"class {i // 130}"} for i in range(10_000)]
    study = {"model": model_folder, "data": write_jsonl(tmp_path / "sorted.jsonl", rows), "task": "classify"}
    with StudyFolder(None) as folder, closing(open_context(load_study(study), folder)) as context:
        labels = [example.label for example in islice(context.corpus.training({"sorted": 1}), 960)]
    assert min(len(set(labels[start : start + 96])) for start in range(0, 960, 96)) >= 40
