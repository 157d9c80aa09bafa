"""TRL's trainers, with their defaults, on a patched model."""

import functools

import datasets
import peft
import pytest
import torch
import trl

import regraft
from tests.conform import TOLERANCE
from tests.engine.harness import gap
from tests.text.toy_tokenizers import byte_level
from tests.zoo import FULL, LINEAR, tiny_model

PROMPTS = ["the cat sat on the mat", "Stop!"]
STEPS, SAMPLES, NEW_TOKENS, TOP_K = 2, 2, 5, 4
MODELS = {
    "dense": ("llama", {}),
    "moe": ("qwen3_moe", {"output_router_logits": True}),
    "hybrid": ("qwen3_5_text", {"layer_types": [LINEAR, FULL]}),
}


@torch.no_grad()
def own_logprobs(model, prompt, completion):
    """[completion, vocabulary]. The class's `forward` is beneath the trainer's autocast."""
    logits = type(model).forward(model, torch.tensor([prompt + completion]), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("weights", ["full", "lora"])
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_every_rollout_comes_from_the_engine_with_the_trained_weights(method, weights, kind, tmp_path, caplog):
    tokenizer, (model_type, fields) = byte_level(), MODELS[kind]
    model = tiny_model(model_type, num_hidden_layers=2, vocab_size=len(tokenizer), **fields)
    model.save_pretrained(tmp_path)  # TRL loads its reference model from there
    model.config.name_or_path = str(tmp_path)
    lengths, fixed = [], functools.partial(own_logprobs, model, [5, 6], [7, 8])
    before_each_step, builds = [], set()

    def check(prompt, completion):
        expected = own_logprobs(model, prompt, completion)
        chosen = expected[range(len(completion)), completion]
        assert (chosen > expected.topk(TOP_K).values[:, -1] - TOLERANCE).all()  # else older weights drew the token
        assert gap(engine.score(prompt, completion).logprobs, chosen) < TOLERANCE

    def reward(prompts, completion_ids, **others):
        lengths.extend(map(len, completion_ids))
        builds.add(engine._loop.lifecycle.builds)
        assert (engine.stats.generated_tokens, engine.report.replayed) == (sum(lengths), True)
        for prompt, completion in zip(tokenizer(prompts).input_ids, completion_ids, strict=True):
            check(prompt, completion)
        assert {engine._loop.lifecycle.builds} == builds  # TRL has turned gradient checkpointing on again meanwhile
        before_each_step.append(fixed())
        return [float(sum(completion)) for completion in completion_ids]

    settings = getattr(trl, f"{method}Config")(
        str(tmp_path),
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=len(PROMPTS) * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        top_k=TOP_K,
        beta=0.05,
        learning_rate=0.02,
        save_strategy="no",
    )
    patched_first = (method == "GRPO") == (kind != "moe")  # both orders, for each trainer and each kind of weights
    if patched_first:
        engine = regraft.patch(model, strict=True)
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        reward,
        settings,
        datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if weights == "lora" else None,
    )
    if not patched_first:
        engine = regraft.patch(trainer.model, strict=True)
    trainer.train()

    assert len(lengths) == STEPS * len(PROMPTS) * SAMPLES
    assert "leaves this call" not in caplog.text
    assert min(map(gap, before_each_step, [*before_each_step[1:], fixed()])) > 10 * TOLERANCE
    assert gap(engine.score([5, 6], [7, 8]).logprobs, fixed()[[0, 1], [7, 8]]) < TOLERANCE
    regraft.unpatch(trainer.model)
    assert engine.model is None
