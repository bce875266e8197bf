"""What `trl sft --config` and `trl dpo --config` read."""

from tunestream.config.trainers.conversion import Conversion


def read(config: Conversion) -> None:
    if any(
        config.peek(key) is not None
        for key in ("reward_funcs", "reward_model_name_or_path", "num_generations")
    ):
        raise config.refuse("rewards")
    study = config.study
    study["model"], study["revision"] = config.take("model_name_or_path"), config.take("model_revision")
    study["trust_remote_code"], study["seed"] = config.take("trust_remote_code"), config.take("seed")
    study["chat_template"] = (
        template if (template := config.peek("chat_template_path") or "").endswith(".jinja") else None
    )
    if study["chat_template"]:
        config.take("chat_template_path")
    if config.peek("beta") is not None or config.peek("loss_type") in ("sigmoid", ["sigmoid"]):
        study["task"] = "dpo"
        config.copy(beta="beta")
    if config.peek("loss_type") in ("nll", "sigmoid", ["sigmoid"]):
        config.take("loss_type")
    _read_data(config)
    if config.take("use_peft"):
        quantised, rslora, dora = map(config.take, ("load_in_4bit", "use_rslora", "use_dora"))
        config.adapters(quantised=quantised, rslora=rslora, dora=dora)
        config.copy(lora_rank="lora_r", lora_alpha="lora_alpha", lora_dropout="lora_dropout")
        if (targets := config.take("lora_target_modules")) not in ("all-linear", ["all-linear"]):
            config.set("lora_targets", targets, "lora_target_modules")
    else:
        study["train"]["method"] = "full"
    config.copy(
        **{key: key for key in ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm")}
    )
    config.set("max_length", config.number("max_length", "max_seq_length"), "max_length")
    config.batch("per_device_train_batch_size", 8)
    config.length("num_train_epochs", "warmup_steps", "max_steps")
    config.schedule("lr_scheduler_type", config.take("lr_scheduler_type"))
    config.optimizer("optim")


def _read_data(config: Conversion) -> None:
    study, text = config.study, config.template("dataset_text_field")
    text = (
        None if text == "{text}" else text
    )  # TRL's default, which doesn't say that the rows are plain text.
    for entry in config.entries("datasets"):
        load = {key: config.take(f"{entry}.{key}") for key in ("name", "data_dir", "data_files")}
        path, split = config.take(f"{entry}.path"), config.take(f"{entry}.split") or "train"
        study["data"] += config.sources(
            path, split, load, text=text, weight=config.number(f"{entry}.fraction")
        )
    if config.peek("test_split_size"):
        config.leave("test_split_size", "The study sizes its own holdout")
    if not study["data"]:
        path, load = config.take("dataset_name"), {"name": config.take("dataset_config")}
        study["data"] = config.sources(path, config.take("dataset_train_split"), load, text=text)
        if config.peek("eval_strategy") not in (None, "no", False):
            study["validation"] = config.sources(
                path, config.take("dataset_test_split") or "test", load, text=text
            )
