"""The lines of Python that load an adapter, with the libraries that its user already has."""

import json

from tunestream.store.records import Description
from tunestream.tasks.task import trust_argument


def language_model_class(multimodal: bool, has_encoder: bool = False) -> str:
    """A multimodal model is loaded whole, since servers know its weights by their names in the whole."""
    if has_encoder:
        return "AutoModelForSeq2SeqLM"
    return "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"


def adapter_code(kind: str, described: Description, folder: str, base: str | None) -> str:
    """An adapter's files can't say the number type of its base model, so these lines do."""
    setup, trust = described.setup, trust_argument(described)
    place, dtype = json.dumps(folder, ensure_ascii=False), json.dumps(setup.dtype)
    options, names, lines = f"dtype={dtype}{trust}", ["AutoTokenizer"], []
    if setup.method == "qlora":
        names, options = [*names, "BitsAndBytesConfig"], f"{options}, quantization_config=four_bit"
        four_bit = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={dtype}'
        lines += [f"four_bit = BitsAndBytesConfig({four_bit})"]
    if own := setup.unpacking:
        names, options = [*names, own], f"{options}, quantization_config={own}(dequantize=True)"
    # For a multimodal model, peft's own choice of class would lack a tower, and so have other names.
    if setup.multimodal or base:
        adapter = "PeftModel"
        name = json.dumps(base or setup.model, ensure_ascii=False)
        revision = f", revision={json.dumps(setup.revision)}" if setup.revision else ""
        names = [kind, *names]
        lines += [f"base = {kind}.from_pretrained({name}{revision}, {options})"]
        lines += [f"model = PeftModel.from_pretrained(base, {place})"]
    else:
        adapter = kind.replace("Auto", "AutoPeft")
        lines += [f"model = {adapter}.from_pretrained({place}, {options})"]
    if setup.stop_tokens:  # peft reads no generation config from an adapter's folder.
        lines += [f"model.generation_config.eos_token_id = {setup.stop_tokens}"]
    imports = [f"from peft import {adapter}", f"from transformers import {', '.join(names)}"]
    return "\n".join([*imports, *lines, f"tokenizer = AutoTokenizer.from_pretrained({place}{trust})"])
