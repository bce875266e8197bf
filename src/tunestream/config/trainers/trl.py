"""What `trl sft --config` and `trl dpo --config` read."""

from tunestream.config.trainers.conversion import OWN_HOLDOUT, TRANSFORMERS, Conversion

KEYS = TRANSFORMERS | {
    "model": "model_name_or_path",
    "revision": "model_revision",
    "beta": "beta",
    "rslora": "use_rslora",
    "dora": "use_dora",
    "max_length": "max_length|max_seq_length",
    "batch_size": "per_device_train_batch_size",
    "length": "num_train_epochs",
    "schedule": "lr_scheduler_type",
    "optimizer": "optim",
}


def read(config: Conversion) -> None:
    if any(map(config.peek, ("reward_funcs", "reward_model_name_or_path", "num_generations"))):
        raise config.refuse("rewards")
    if config.peek("beta") is not None or config.peek("loss_type") in ("sigmoid", ["sigmoid"]):
        config.study["task"] = "dpo"
    if config.peek("loss_type") in ("nll", "sigmoid", ["sigmoid"]):
        config.take("loss_type")
    config.read_table(has_adapters=config.take("use_peft"), default_batch=8)
    if str(config.peek("chat_template_path")).endswith(".jinja"):
        config.study["chat_template"] = config.take("chat_template_path")
    _read_data(config)


def _read_data(config: Conversion) -> None:
    study, text = config.study, config.template("dataset_text_field")
    text = None if text == "{text}" else text  # TRL's default doesn't say that the rows are plain text.
    for entry in config.entries("datasets"):
        load = {key: config.take(f"{entry}.{key}") for key in ("name", "data_dir", "data_files")}
        path, split = config.take(f"{entry}.path"), config.take(f"{entry}.split") or "train"
        weight = config.number(f"{entry}.fraction")
        study["data"] += config.sources(path, split, load, text=text, weight=weight)
    if config.peek("test_split_size"):
        config.leave("test_split_size", OWN_HOLDOUT)
    if not study["data"]:
        path, load = config.take("dataset_name"), {"name": config.take("dataset_config")}
        study["data"] = config.sources(path, config.take("dataset_train_split"), load, text=text)
        if config.peek("eval_strategy") not in (None, "no", False):
            split = config.take("dataset_test_split") or "test"
            study["validation"] = config.sources(path, split, load, text=text)
