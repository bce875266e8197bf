"""A study's tokenizer or image processor, and its longest example. No weights are loaded."""

from pathlib import Path
from typing import Any

from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.train.pretrained import adapter_file, explained, hub_options, load_config, without_adapter
from tunestream.train.served_template import without_prompts

DEFAULT_MAX_LENGTH = 1024


def load_tokenizer(study: Study) -> Any:
    template = _chat_template(study.chat_template) if study.chat_template else None
    config = load_config(study)
    from transformers import AutoTokenizer

    if adapter_file(study) and not _has_tokenizer(study):
        study = without_adapter(study)
    with explained(study.model):
        tokenizer = AutoTokenizer.from_pretrained(study.model, config=config, **hub_options(study))
    # Without tokenizer files, transformers builds one that knows its special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"model: {study.model} has no tokenizer. Save one beside it with save_pretrained.")
    tokenizer.chat_template = without_prompts(template or tokenizer.chat_template)
    return tokenizer


def load_image_processor(study: Study) -> Any:
    # In 5.17, the name at the top of the package asks for torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with explained((study := without_adapter(study)).model):
        return AutoImageProcessor.from_pretrained(study.model, backend="pil", **hub_options(study))


def _has_tokenizer(study: Study) -> bool:
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    with explained(study.model):
        return bool(get_tokenizer_config(study.model, revision=study.revision))


def _chat_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"chat_template: cannot read {setting}: {getattr(error, 'strerror', 'it is not UTF-8')}.\n"
            "Give a Jinja file, or the template's text."
        ) from None


def max_length_for(study: Study) -> int:
    config = load_config(study).get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if limit and ("roberta" in config.model_type or limit % 64 == 2):
        limit -= 2  # RoBERTa and its kin number positions from 2: hence their 514.
    wanted = study.train.max_length
    if wanted and limit and wanted > limit:
        raise InputError(f"train.max_length is {wanted}, but the model has {limit} positions. Lower it.")
    return wanted or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)


def pair_separator(tokenizer: Any) -> int | None:
    """The token that ends a pair's first text, if the tokenizer gives the second another token type."""
    pair = tokenizer("a", "a")
    types = pair.get("token_type_ids", [])
    return int(pair["input_ids"][types.index(1) - 1]) if 1 in types else None
