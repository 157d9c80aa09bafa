import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import regraft
from regraft.adapter.rewrite.quantizing import Packer
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import unpaged
from tests.zoo import tiny_model

PROMPT = list(range(10, 90))
OPTIONS = {"max_new_tokens": 6, "logprobs": True, "progress": False}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def trained(model, folder, seed=0, **config):
    """A PeftModel whose trainable tensors have all moved, saved in the folder."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        config = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION} | config
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"target_modules": "all-linear"}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"layers.1.self_attn.q_proj": 20}},
        ),
        ("qwen2", {"use_dora": True}),
        ("qwen2", {"lora_bias": True, "bias": "all", "target_modules": ["q_proj"]}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("granitemoe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]}),
        ("jamba", {"target_modules": ["in_proj", "x_proj", "q_proj"]}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "o_proj"]}),
        ("mpt", {"target_modules": ["Wqkv", "out_proj"]}),
        unpaged("bloom", {"target_modules": ["query_key_value"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_each_request_matches_peft_with_its_own_adapter(model_type, config, tmp_path):
    model = tiny_model(model_type)
    references = {name: trained(model, tmp_path / name, seed, **config) for seed, name in enumerate("ab")}
    engine = regraft.wrap(model, max_batch_tokens=48)
    for name in references:
        engine.load_adapter(tmp_path / name, name)
    names = ["a", None, "b", "a"]
    for _ in range(2):  # the second time, on cached prompts
        completions = engine.generate([PROMPT] * 4, [regraft.Sampling(adapter=name) for name in names], **OPTIONS)
        for name, completion in zip(names, completions, strict=True):
            assert deviation(references.get(name, model), PROMPT, completion) < TOLERANCE
    assert deviation(model, PROMPT, completions[0], greedy=False) > 10 * TOLERANCE
    score = engine.score(PROMPT, completions[2].token_ids, adapter="b")
    assert score.logprobs == pytest.approx(completions[2].logprobs, abs=TOLERANCE)
    if model_type != "bloom":
        assert all(completion.cached_tokens == 64 for completion in completions)
        assert engine._loop.stepper.executor.replay(True, adapters=True).batch_invariant


def test_adapters_come_and_go_on_the_same_base_weights(tmp_path, monkeypatch):
    model = tiny_model("llama", num_hidden_layers=1)
    references = {name: trained(model, tmp_path / name, seed) for seed, name in enumerate("ab")}
    engine = regraft.wrap(model)
    monkeypatch.setattr(Packer, "pack", lambda *args: pytest.fail("a base weight was packed again"))
    for name in references:
        engine.load_adapter(tmp_path / name, name)
    assert engine.adapters == ["a", "b"]
    streams = {name: engine.stream(PROMPT, adapter=name, max_new_tokens=6, logprobs=True) for name in references}
    next(streams["a"]), next(streams["b"])
    engine.unload_adapter("a")
    assert engine.adapters == ["b"]
    assert deviation(references["b"], PROMPT, list(streams["b"])[-1].completion) < TOLERANCE
    with pytest.raises(regraft.RequestError, match="'a' has been unloaded"):
        list(streams["a"])
    with pytest.raises(ValueError, match="no adapter 'a' to unload"):
        engine.unload_adapter("a")
    for each in (model, references["b"].get_base_model()):
        each.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert deviation(references["b"], PROMPT, engine.generate(PROMPT, adapter="b", **OPTIONS)) < TOLERANCE
    engine.unload_adapter("b")
    assert deviation(model, PROMPT, engine.generate(PROMPT, **OPTIONS)) < TOLERANCE


def test_dora_follows_new_base_weights(tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    reference, engine = trained(model, tmp_path, use_dora=True), regraft.wrap(model)
    engine.load_adapter(tmp_path, "dora")
    for each in (model, reference.get_base_model()):
        each.model.layers[0].self_attn.v_proj.weight.data.mul_(3)
    assert deviation(reference, PROMPT, engine.generate(PROMPT, adapter="dora", **OPTIONS)) < TOLERANCE


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_adapters_of_other_ranks_and_targets_on_a_loaded_model(backend, tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "base")
    first = trained(model, tmp_path / "first", r=3, use_dora=True)
    second = trained(model, tmp_path / "second", r=16, target_modules=["v_proj", "down_proj"])
    engine = regraft.load(tmp_path / "base", backend=backend)
    engine.load_adapter(tmp_path / "first", "x")
    engine.load_adapter(tmp_path / "second", "y")
    both = engine.generate([PROMPT] * 2, [regraft.Sampling(adapter=name) for name in "xy"], **OPTIONS)
    assert max(deviation(first, PROMPT, both[0]), deviation(second, PROMPT, both[1])) < TOLERANCE
    engine.load_adapter(tmp_path / "second", "x")  # the same name, with its prompt in the cache
    assert deviation(second, PROMPT, engine.generate(PROMPT, adapter="x", **OPTIONS)) < TOLERANCE


@pytest.mark.parametrize("config", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
def test_a_live_peft_model_is_followed(config, tmp_path):
    base = tiny_model("llama")
    model, other = trained(base, tmp_path / "a", **config), trained(base, tmp_path / "b", seed=1, **config)
    model.load_adapter(tmp_path / "b", "other")
    first, engine = copy.deepcopy(model), regraft.wrap(model, strict=True)
    assert engine.model is model
    assert deviation(first, PROMPT, engine.generate(PROMPT, **OPTIONS)) < TOLERANCE
    with model.disable_adapter():
        assert deviation(base, PROMPT, engine.generate(PROMPT, **OPTIONS)) < TOLERANCE
    model.set_adapter("other")
    assert deviation(other, PROMPT, engine.generate(PROMPT, **OPTIONS)) < TOLERANCE
    assert engine.report.replayed


def test_prompt_tuning_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(regraft.UnsupportedModelError, match="PromptTuningConfig"):
        regraft.wrap(peft.get_peft_model(tiny_model("llama"), config))


def test_a_bad_adapter_is_named_and_loses_nothing(tmp_path):
    model = tiny_model("llama")
    good, engine = trained(model, tmp_path / "good"), regraft.wrap(model)
    engine.load_adapter(tmp_path / "good", "good")
    trained(tiny_model("llama", hidden_size=32), tmp_path / "narrow")
    trained(tiny_model("llama", num_hidden_layers=3), tmp_path / "deep")
    for name in ("variant", "halved"):
        trained(model, tmp_path / name)
    config, weights = tmp_path / "variant/adapter_config.json", tmp_path / "halved/adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    save_file({key: value.clone() for key, value in load_file(weights).items() if "lora_B" not in key}, weights)
    for folder, error, cause in [
        ("narrow", regraft.CheckpointError, r"self_attn\.k_proj\.lora_A\.weight has the shape"),
        ("deep", regraft.CheckpointError, r"layers\.2\.self_attn"),
        ("variant", regraft.UnsupportedModelError, "pissa"),
        ("halved", regraft.CheckpointError, "lora_A.weight is missing"),
        ("absent", regraft.CheckpointError, "absent"),
    ]:
        with pytest.raises(error, match=cause):
            engine.load_adapter(tmp_path / folder, "good")
    with pytest.raises(regraft.RequestError, match="no adapter 'god'") as refusal:
        engine.generate([PROMPT] * 2, [regraft.Sampling(), regraft.Sampling(adapter="god")])
    assert refusal.value.indices == [1]
    assert deviation(good, PROMPT, engine.generate(PROMPT, adapter="good", **OPTIONS)) < TOLERANCE


def test_a_saved_module_that_the_model_never_calls_is_refused(tmp_path):
    model = tiny_model("jamba")
    trained(model, tmp_path, modules_to_save=["dt_proj"])
    with pytest.raises(regraft.UnsupportedModelError, match="dt_proj"):
        regraft.wrap(model).load_adapter(tmp_path, "a")


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_that_was_there_during_loading_is_not_recorded(everywhere, tmp_path):
    model = tiny_model("llama")
    trained(model, tmp_path)
    clean, engine = (regraft.wrap(model.half()) for _ in range(2))
    clean.load_adapter(tmp_path, "a")
    register = (
        torch.nn.modules.module.register_module_forward_hook if everywhere else model.model.norm.register_forward_hook
    )
    with register(lambda module, args, out: out * 2 if "Norm" in type(module).__name__ else None):
        engine.load_adapter(tmp_path, "a")
    assert engine.generate(PROMPT, adapter="a", **OPTIONS) == clean.generate(PROMPT, adapter="a", **OPTIONS)
