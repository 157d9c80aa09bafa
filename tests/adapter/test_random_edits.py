"""After any edit to a live model, in any order, the next call gives what the model's own forward pass gives."""

import random
import warnings

import pytest

from tests.adapter.edits import EDITS, EXPERT_EDITS, MIXER_EDITS, PEFT_EDITS, Subject, lora_model
from tests.engine.harness import all_logprobs, either_mode, gap, ids
from tests.zoo import tiny_model

MODELS = {
    "dense": lambda: tiny_model("llama", num_hidden_layers=2),
    "moe": lambda: tiny_model("qwen3_moe", num_hidden_layers=2),
    "hybrid": lambda: tiny_model("jamba", num_hidden_layers=2, attn_layer_period=2, attn_layer_offset=1),
    "peft": lambda: lora_model(0),
}
HOOKS = ("register_a_hook", "prune_a_linear")
PROMPT, CLOSE = ids(9), 3e-4


def assert_followed(engine, subject, edit):
    before = all_logprobs(subject.model, PROMPT)
    edit(subject)
    with warnings.catch_warnings(action="ignore"):  # some edits are for fallback mode
        completion = engine.generate(PROMPT, max_new_tokens=2, temperature=0, logprobs=True, ignore_eos=True)
        scores = engine.score(PROMPT).logprobs
    tokens = PROMPT + completion.token_ids
    after = all_logprobs(subject.model, tokens)
    assert gap(after[: len(PROMPT)], before) > 10 * CLOSE, f"{edit.__name__} has no effect"
    assert gap([*scores, *completion.logprobs], after[range(len(tokens) - 1), tokens[1:]]) < CLOSE, edit.__name__


@pytest.mark.parametrize("kind", MODELS)
def test_random_edits(kind, monkeypatch, tmp_path):
    """Each kind of edit meets at least one kind of model."""
    edits = random.Random(0).sample(EDITS, len(EDITS))[list(MODELS).index(kind) :: len(MODELS)]
    choices = random.Random(kind)
    edits += choices.sample(EDITS, 2) + {"moe": EXPERT_EDITS, "hybrid": MIXER_EDITS}.get(kind, [])
    choices.shuffle(edits)
    edits.sort(key=lambda edit: edit.__name__ in HOOKS)  # from then on nothing is replayed or reused
    subject = Subject(MODELS[kind](), choices, monkeypatch, tmp_path)
    engine = either_mode(subject.model, page_size=4)
    assert engine.report.mode == "paged"
    for edit in (PEFT_EDITS if kind == "peft" else []) + edits:
        assert_followed(engine, subject, edit)


def test_a_list_in_the_config():
    model = tiny_model("qwen3", num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"])
    subject = Subject(model, random.Random(0), None, None)

    def reverse_the_layer_types(subject):
        model.config.layer_types.reverse()

    assert_followed(either_mode(model), subject, reverse_the_layer_types)
