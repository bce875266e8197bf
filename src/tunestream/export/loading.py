"""The lines of Python that load a study's model, with the libraries that its user already has."""

import json

from tunestream.store.records import (
    Description,
)
from tunestream.tasks import task_named


def is_adapter(described: Description) -> bool:
    return not task_named(described.task).classifies() and described.setup.method != "full"


def loading_code(
    described: Description, folder: str, *, merged: bool = False, base: str | None = None
) -> str:
    """A whole model's files say its number type. An adapter's can't, so that of its base model is named.

    `base` is where the base model is looked for, if not where the adapter says.
    """
    place, dtype = json.dumps(folder, ensure_ascii=False), json.dumps(described.setup.dtype)
    trust = ", trust_remote_code=True" if described.study.get("trust_remote_code") else ""
    setup, classifies = described.setup, task_named(described.task).classifies()
    kind = "AutoModelForImageTextToText" if setup.multimodal else "AutoModelForCausalLM"
    kind = "AutoModelForSequenceClassification" if classifies else kind
    options, names, lines = f"dtype={dtype}{trust}", ["AutoTokenizer"], []
    if not is_adapter(described) or merged:
        lines += [f"model = {kind}.from_pretrained({place}{trust})"]
        imports = [f"from transformers import {kind}, AutoTokenizer"]
    else:
        if setup.method == "qlora":
            names, options = [*names, "BitsAndBytesConfig"], f"{options}, quantization_config=four_bit"
            four_bit = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={dtype}'
            lines += [f"four_bit = BitsAndBytesConfig({four_bit})"]
        adapter = "PeftModel" if setup.multimodal or base else "AutoPeftModelForCausalLM"
        if (
            setup.multimodal or base
        ):  # peft's own choice of class would lack a tower, and so have other names.
            names, revision = (
                [kind, *names],
                f", revision={json.dumps(setup.revision)}" * bool(setup.revision),
            )
            name = json.dumps(base or setup.model, ensure_ascii=False)
            lines += [f"base = {kind}.from_pretrained({name}{revision}, {options})"]
            lines += [f"model = PeftModel.from_pretrained(base, {place})"]
        else:
            lines += [f"model = {adapter}.from_pretrained({place}, {options})"]
        if setup.stop_tokens:  # peft reads no generation config from an adapter's folder.
            lines += [f"model.generation_config.eos_token_id = {setup.stop_tokens}"]
        imports = [f"from peft import {adapter}", f"from transformers import {', '.join(names)}"]
    return "\n".join([*imports, *lines, f"tokenizer = AutoTokenizer.from_pretrained({place}{trust})"])
