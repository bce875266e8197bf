"""The lines of Python that load a study's model, with the libraries that its user already has."""

import json

from tunestream.store.result import Result


def is_adapter(result: Result) -> bool:
    return result.get("task") != "classify" and (result.get("setup") or {}).get("method") != "full"


def loading_code(result: Result, folder: str, *, merged: bool = False) -> str:
    """The number type is named, since a base model's own may be too coarse to give the study's scores."""
    setup, place = result.get("setup") or {}, json.dumps(folder, ensure_ascii=False)
    dtype = json.dumps(str(setup.get("dtype", "float32")).removeprefix("torch."))
    trust = ", trust_remote_code=True" if (result.get("study") or {}).get("trust_remote_code") else ""
    options, before = f"dtype={dtype}{trust}", []
    if is_adapter(result) and not merged:
        kind, names = "AutoPeftModelForCausalLM", "AutoTokenizer"
        if setup.get("method") == "qlora":
            names, options = f"{names}, BitsAndBytesConfig", f"{options}, quantization_config=four_bit"
            four_bit = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={dtype}'
            before = [f"four_bit = BitsAndBytesConfig({four_bit})"]
        imports = [f"from peft import {kind}", f"from transformers import {names}"]
    else:
        kind = (
            "AutoModelForSequenceClassification"
            if result.get("task") == "classify"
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
