"""Our loss and gradients against those of transformers, peft and TRL."""

import pytest
import torch
from peft import PeftModel
from tiny import save_tiny_model
from training import (
    DEVICES,
    assert_same_gradients,
    gradients,
    gradients_of,
    network_for,
    padded,
    random_examples,
    save,
    shaken,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tunestream.tasks.classify import Classification
from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.sft import Supervised
from tunestream.train.loop import accumulate_gradient
from tunestream.train.microbatch import MicroBatching
from tunestream.train.quantisation import four_bit

NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "distilbert": {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "roberta": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": 1},
}
OTHER_SETTINGS = {"mistral": {"sliding_window": 8}, "granite": {"logits_scaling": 4.0}}


def tiny(tmp_path, architecture):
    settings = NO_DROPOUT.get(architecture, {}) | OTHER_SETTINGS.get(architecture, {})
    return save_tiny_model(tmp_path / "base", architecture, initializer_range=0.1, **settings)


def as_peft(weights, tokenizer, base, **loading):
    save(Supervised, weights, tokenizer, base.parent / "saved")
    model = AutoModelForCausalLM.from_pretrained(base, use_kernels=False, **loading)
    return PeftModel.from_pretrained(model, base.parent / "saved", is_trainable=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    "architecture", ["llama", "gpt_neox", "gpt2", "qwen2", "gemma2", "mistral", "granite", "phi", "bloom"]
)
def test_sft_equals_transformers(tmp_path, tokenizer, architecture, method, device):
    base, examples = tiny(tmp_path, architecture), random_examples(5)
    network = network_for(base, method=method, device=device)
    assert network.head is not None
    assert network.forward.is_packed == (architecture != "bloom")
    with shaken(network) as weights:
        loss = accumulate_gradient(Supervised(network), weights, examples, MicroBatching(200))
        ours = gradients(weights)
        model = (
            as_peft(weights, tokenizer, base)
            if method == "lora"
            else AutoModelForCausalLM.from_pretrained(base)
        )
    expected = model(**padded([example.tokens for example in examples])).loss
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, gradients_of(model))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "phi"])
@pytest.mark.parametrize("variant", ["plain", "rslora", "dora"])
def test_each_lora_variant_equals_pefts_and_merges_alike(tmp_path, tokenizer, variant, architecture):
    """With an adapter on the output layer too, which is plain, tied, capped or has a bias."""
    base, examples = tiny(tmp_path, architecture), random_examples(4)
    network = network_for(base)
    with shaken(network, lora_variant=variant, lora_rank=20, output_layer_rate=1.0) as weights:
        assert len(weights.adapters["lm_head"].down) == 16
        loss = accumulate_gradient(Supervised(network), weights, examples, MicroBatching(200))
        ours, model = gradients(weights), as_peft(weights, tokenizer, base)
        merged = {name: adapter.merged_weight() for name, adapter in weights.adapters.items()}
    expected = model(**padded([example.tokens for example in examples])).loss
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, gradients_of(model))
    whole = model.merge_and_unload()
    torch.testing.assert_close(merged, {name: whole.get_submodule(name).weight.data for name in merged})


def test_a_head_of_an_unknown_kind_falls_back_to_the_models_own_logits(tmp_path, tokenizer, monkeypatch):
    from tunestream.tasks.language.lm_head import LMHead

    monkeypatch.setattr(LMHead, "of", lambda model: LMHead(model.get_output_embeddings(), 1.0, None))
    base, examples = tiny(tmp_path, "granite"), random_examples(3)
    network = network_for(base)
    assert network.head is None
    with shaken(network) as weights:
        loss = accumulate_gradient(Supervised(network), weights, examples, MicroBatching(200))
        model = as_peft(weights, tokenizer, base)
    assert loss.item() == pytest.approx(model(**padded([e.tokens for e in examples])).loss.item(), rel=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_qlora_equals_peft_on_a_four_bit_model(tmp_path, tokenizer, device):
    base = save_tiny_model(tmp_path / "base", hidden_size=64, num_key_value_heads=4)
    network, examples = network_for(base, method="qlora", device=device), random_examples(4)
    assert all(layer.weight.dtype == torch.uint8 for layer in network.targets.values())
    with shaken(network) as weights:
        loss = accumulate_gradient(Supervised(network), weights, examples, MicroBatching(1000))
        ours = gradients(weights)
        loading = {"quantization_config": four_bit(torch.float32), "device_map": {"": device}}
        model = as_peft(weights, tokenizer, base, **loading).train()
    batch = {name: tensor.to(device) for name, tensor in padded([e.tokens for e in examples]).items()}
    expected = model(**batch).loss
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, {name: grad.cpu() for name, grad in gradients_of(model).items()})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_16_bits_stay_near_float32(tmp_path, half, method, device):
    base, examples, found = tiny(tmp_path, "llama"), random_examples(4), {}
    for dtype in ("float32", half):
        network = network_for(base, method=method, dtype=dtype, device=device)
        assert network.forward.is_packed and network.head
        with shaken(network) as weights:
            accumulate_gradient(Supervised(network), weights, examples, MicroBatching(200))
            found[dtype] = gradients(weights)
    assert_same_gradients(found[half], found["float32"], tolerance=0.05)


@pytest.mark.parametrize("device", DEVICES)
def test_dpo_equals_trl(tmp_path, tokenizer, device):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    base, pairs = tiny(tmp_path, "llama"), random_examples(4, pairs=True)
    network = network_for(base, task="dpo", device=device)
    with shaken(network, beta=0.3) as weights:
        loss = accumulate_gradient(DirectPreference(network), weights, pairs, MicroBatching(300))
        ours, model = gradients(weights), as_peft(weights, tokenizer, base)
    settings = DPOConfig(tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False)
    trainer = DPOTrainer(
        model,
        ref_model=AutoModelForCausalLM.from_pretrained(base),
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=type(tokenizer).from_pretrained(base),
    )
    rows = [
        {
            "prompt_ids": pair.tokens.ids[~pair.tokens.trained].tolist(),
            "chosen_ids": pair.tokens.ids[pair.tokens.trained].tolist(),
            "rejected_ids": pair.rejected.ids[pair.rejected.trained].tolist(),
        }
        for pair in pairs
    ]
    expected = trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows))
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(ours, gradients_of(model))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["distilbert", "bert", "roberta", "llama", "gpt2", "bloom"])
def test_classification_equals_transformers(tmp_path, tokenizer, architecture, device):
    base, labels = tiny(tmp_path, architecture), ["red", "green", "blue"]
    network = network_for(base, labels, method="full", device=device)
    examples = random_examples(5, labels=labels)
    assert network.forward.is_packed == (architecture != "bloom")
    with shaken(network) as weights:
        loss = accumulate_gradient(Classification(network), weights, examples, MicroBatching(200))
        ours = gradients(weights)
        save(Classification, weights, type(tokenizer).from_pretrained(base), tmp_path / "saved")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert model.config.id2label == dict(enumerate(labels))
    batch = padded([example.tokens for example in examples])
    batch["input_ids"][batch["attention_mask"] == 0] = model.config.pad_token_id
    expected = model(**batch | {"labels": torch.tensor([labels.index(e.label) for e in examples])}).loss
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, gradients_of(model))
