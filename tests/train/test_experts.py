"""Mixtures of experts: adapters on the fused experts, and the load-balancing loss."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from studies import small_study
from tiny import colour_rows, save_tiny_model, write_jsonl
from torch.utils._python_dispatch import TorchDispatchMode
from training import DEVICES, assert_same_gradients, network_for, padded, random_examples, save, shaken
from transformers import AutoModelForCausalLM

import tunestream
from tunestream.cli import main
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.errors import InputError
from tunestream.finetune.context import TrainingContext
from tunestream.tasks.sft import Supervised
from tunestream.train.loop import accumulate_gradient
from tunestream.train.memory import Footprint
from tunestream.train.microbatch import MicroBatching
from tunestream.train.saving import save_merged
from tunestream.train.weights import Weights

QWEN = {"num_experts": 4, "moe_intermediate_size": 48}
SHAPES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": QWEN,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
}


def tiny(tmp_path, architecture="mixtral"):
    common = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5, "initializer_range": 0.2}
    return save_tiny_model(tmp_path / "base", architecture, **common | SHAPES[architecture])


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)


def as_peft(weights, tokenizer, base):
    save(Supervised, weights, tokenizer, base.parent / "saved")
    return PeftModel.from_pretrained(plain(base), base.parent / "saved", is_trainable=True)


def saved_gradients(weights, tokenizer, folder):
    """Under the names that they are saved by."""
    with weights.replaced_by({name: weight.grad for name, weight in weights.parameters.items()}):
        save(Supervised, weights, tokenizer, folder)
    return load_file(folder / "adapter_model.safetensors")


def peft_gradients(model):
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return get_peft_model_state_dict(model, found)


def losses(model, examples):
    """With the balancing loss, and without."""
    output = model(**padded([example.tokens for example in examples]), output_router_logits=True)
    return output.loss, output.loss.item() - 0.5 * output.aux_loss.item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", SHAPES)
def test_the_gradient_is_pefts_with_the_balancing_loss_and_the_loss_is_without_it(
    tmp_path, tokenizer, architecture, device
):
    base, examples = tiny(tmp_path, architecture), random_examples(4)
    network = network_for(base, device=device)
    assert network.forward.is_packed == (architecture != "gpt_oss")
    with shaken(network, lora_variant="rslora" if architecture == "qwen3_moe" else "plain") as weights:
        micro = MicroBatching(1000, checkpointing=architecture in ("mixtral", "gpt_oss"))
        loss = accumulate_gradient(Supervised(network), weights, examples, micro)
        ours = saved_gradients(weights, tokenizer, tmp_path / "gradients")
        save_merged(weights, tmp_path / "merged")
        theirs, merged = as_peft(weights, tokenizer, base), plain(tmp_path / "merged")
    assert sum(".experts." in name for name in ours) == 8
    whole, reported = losses(theirs, examples)
    whole.backward()
    assert [loss.item(), losses(merged, examples)[1]] == pytest.approx([reported] * 2, rel=1e-5)
    assert_same_gradients(ours, peft_gradients(theirs))
    assert not any("forward" in vars(module) for module in network.model.modules())


def test_each_micro_batch_is_balanced_alone_and_counts_by_its_trained_tokens(tmp_path, tokenizer):
    base, examples = tiny(tmp_path), random_examples(2)
    task = Supervised(network_for(base))
    with shaken(task.base) as weights:
        accumulate_gradient(task, weights, examples, MicroBatching(1))
        ours = saved_gradients(weights, tokenizer, tmp_path / "gradients")
        theirs = as_peft(weights, tokenizer, base)
    for example in examples:
        (losses(theirs, [example])[0] * task.terms([example]) / task.terms(examples)).backward()
    assert_same_gradients(ours, peft_gradients(theirs))


@pytest.mark.parametrize("device", DEVICES)
def test_training_in_16_bits_makes_no_tensor_of_the_experts_size_and_the_plan_counts_them(tmp_path, device):
    network, made = network_for(tiny(tmp_path), dtype="bfloat16", device=device), set()

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            output = function(*arguments, **named or {})
            if isinstance(output, torch.Tensor) and not function.is_view:
                made.add(tuple(sorted(output.shape)))
            return output

    with shaken(network, lora_rank=6, output_layer_rate=1.0) as weights:
        with Shapes():
            accumulate_gradient(Supervised(network), weights, random_examples(2), MicroBatching(1000))
        assert all(weight.grad.any() for weight in weights.parameters.values())
    assert {weights.adapters[name].rank for name in network.experts} == {3}
    assert made and not made & {tuple(sorted(layer.weight.shape)) for layer in network.experts.values()}
    assert Footprint.of(network, 6, 3).trained == sum(w.nbytes for w in weights.parameters.values())


@pytest.mark.parametrize(
    ("targets", "recipe", "adapted"),
    [(["down_proj"], {"lora_dropout": 0.1}, 2), (["q_proj"], {}, 0), (None, {"lora_variant": "dora"}, 0)],
)
def test_peft_loads_other_targets_dropout_and_dora(tmp_path, tokenizer, targets, recipe, adapted):
    base, ids = tiny(tmp_path), torch.arange(5, 25)[None]
    network = network_for(base, lora_targets=targets)
    with shaken(network, **recipe) as weights, torch.no_grad():
        assert len(weights.adapters.keys() & network.experts.keys()) == adapted
        torch.testing.assert_close(as_peft(weights, tokenizer, base)(ids).logits, network.model(ids).logits)


def test_dora_on_experts_alone_is_refused(tmp_path):
    with pytest.raises(InputError, match="take no DoRA"):
        shaken(network_for(tiny(tmp_path), lora_targets=["gate_up_proj"]), lora_variant="dora")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_adapter_that_peft_made_for_experts_is_trained_further(tmp_path, tokenizer, method):
    base, examples = tiny(tmp_path, "gpt_oss"), random_examples(2)
    experts = {"target_parameters": ["down_proj", "gate_up_proj"], "rank_pattern": {"down_proj": 1}}
    theirs = get_peft_model(
        plain(base), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **experts)
    )
    theirs.save_pretrained(tmp_path / "given")
    network = network_for(tmp_path / "given", method=method)
    with Weights(network, Hyperparameters(learning_rate=1e-3), seed=0) as weights:
        loss = accumulate_gradient(Supervised(network), weights, examples, MicroBatching(1000))
        again = as_peft(weights, tokenizer, base) if method == "lora" else network.model
        found = [loss.item(), losses(again, examples)[1]]
    assert found == pytest.approx([losses(theirs, examples)[1]] * 2, rel=1e-5)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_study_is_scored_again_and_an_older_one_goes_on_without_expert_adapters(
    tmp_path, monkeypatch, capsys, is_older
):
    test = write_jsonl(tmp_path / "test.jsonl", colour_rows(4, seed=9))
    study = small_study(tiny(tmp_path), tmp_path, budget="1x", test=test, train={"length": "300 tokens"})
    if is_older:
        with monkeypatch.context() as patch:
            patch.setattr(TrainingContext, "task_facts", {})
            tunestream.run(study, progress=False)
    result = tunestream.run(study | {"budget": "2x"} if is_older else study, progress=False)
    assert main(["eval", str(result.path), "--data", str(test), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["loss"] == pytest.approx(result.best.test, rel=1e-4)
    assert main(["export", str(result.path), "--trial", "0", "--to", str(tmp_path / "trial")]) == 0
    for folder in (result.path / "best", tmp_path / "trial"):
        assert (
            any(".experts." in name for name in load_file(folder / "adapter_model.safetensors")) != is_older
        )
