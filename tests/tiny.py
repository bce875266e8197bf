"""Tiny models of real architectures, a tokenizer for them, and data that they can learn. No download."""

import json
import random

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "rose": "red", "sun": "yellow"}


def colour_rows(count, seed=0):
    """Rows with distinct prompts and answers that follow from them."""
    rng = random.Random(seed)
    things = [rng.choice(list(COLOURS)) for _ in range(count)]
    return [
        {
            "prompt": f"Question {seed}-{i}: what colour is the {thing}?",
            "completion": f"It is {COLOURS[thing]}.",
        }
        for i, thing in enumerate(things)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def tiny_tokenizer(chat_template=CHATML):
    """Byte-level BPE, so any text survives a round trip."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"user\n{row['prompt']}\nassistant\n{row['completion']}" for row in colour_rows(100)]
    backend.train_from_iterator(texts, trainer)
    eos = "<|im_end|>" if chat_template == CHATML else "<|endoftext|>"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, chat_template=chat_template)


def tiny_config(architecture="llama", **settings):
    from transformers import AutoConfig

    common = {"vocab_size": 384, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    decoder = sizes | {"intermediate_size": 64, "max_position_embeddings": 1024}
    grouped = decoder | {"num_key_value_heads": 2}
    shapes = {
        "gpt2": sizes,
        "bloom": sizes,
        "gpt_neox": decoder,
        "bert": decoder | {"pad_token_id": 0},
        "roberta": decoder,
        "distilbert": sizes | {"hidden_dim": 64, "pad_token_id": 0},
        "gemma2": grouped | {"head_dim": 8, "final_logit_softcapping": 0.5, "sliding_window": 8},
        "qwen3": grouped | {"head_dim": 8},
    }
    return AutoConfig.for_model(architecture, **common | shapes.get(architecture, grouped) | settings)


def save_tiny_model(folder, architecture="llama", **settings):
    import torch
    from transformers import AutoModel, AutoModelForCausalLM

    torch.manual_seed(0)
    kind = AutoModel if "bert" in architecture else AutoModelForCausalLM
    kind.from_config(tiny_config(architecture, **settings)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_multimodal_model(folder, architecture):
    """A text decoder beside a vision tower, and in Gemma 4 an audio tower too."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": 2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    qwen_vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 32,
    }
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 1.0,
    }
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    linear |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
    per_layer = {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
    parts = {
        "qwen3_5": {"text_config": text | linear | {"rope_parameters": rope}, "vision_config": qwen_vision},
        "qwen3_vl": {"text_config": text | {"rope_parameters": rope}, "vision_config": qwen_vision},
        "gemma3": {"text_config": text, "vision_config": vision},
        "mistral3": {"text_config": text, "vision_config": vision},
        "gemma4": {
            "text_config": text | per_layer | {"layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": vision
            | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
            "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        },
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **parts[architecture])
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder
