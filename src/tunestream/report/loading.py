"""The lines of Python that load a study's model, with the libraries that its user already has."""

import json

from tunestream.store.records import (
    Description,
)
from tunestream.tasks import task_named


def is_adapter(described: Description) -> bool:
    return not task_named(described.task).classifies() and described.setup.method != "full"


def loading_code(described: Description, folder: str, *, merged: bool = False) -> str:
    """The number type is named, since a base model's own may be too coarse to give the study's scores."""
    place, dtype = json.dumps(folder, ensure_ascii=False), json.dumps(described.setup.dtype)
    trust = ", trust_remote_code=True" if described.study.get("trust_remote_code") else ""
    options, before = f"dtype={dtype}{trust}", []
    if is_adapter(described) and not merged:
        kind, names = "AutoPeftModelForCausalLM", "AutoTokenizer"
        if described.setup.method == "qlora":
            names, options = f"{names}, BitsAndBytesConfig", f"{options}, quantization_config=four_bit"
            four_bit = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={dtype}'
            before = [f"four_bit = BitsAndBytesConfig({four_bit})"]
        imports = [f"from peft import {kind}", f"from transformers import {names}"]
    else:
        kind = (
            "AutoModelForSequenceClassification"
            if task_named(described.task).classifies()
            else "AutoModelForCausalLM"
        )
        imports = [f"from transformers import {kind}, AutoTokenizer"]
    return "\n".join(
        [
            *imports,
            *before,
            f"model = {kind}.from_pretrained({place}, {options})",
            f"tokenizer = AutoTokenizer.from_pretrained({place}{trust})",
        ]
    )
