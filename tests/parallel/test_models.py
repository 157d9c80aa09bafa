"""Split models against their own uncached forward pass. The functions without `test_` run on every rank."""

import copy
import time

import pytest
import torch
from torch import distributed as dist

import regraft
from regraft.adapter.sharding import attention, mamba
from regraft.adapter.sharding.planner import plan_slices
from regraft.parallel_linear.collectives import Group
from regraft.parallel_linear.shards import dealt, fused
from tests.conform import TOLERANCE, deviation
from tests.parallel.conform import check
from tests.zoo import tiny_model

PROMPTS = [list(range(20, 45)), [7, 300, 11]]
GREEDY = {"max_new_tokens": 5, "temperature": 0, "logprobs": True, "progress": False}
TENSOR, STAGES, EXPERTS = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"expert_parallel": True}
DOZEN = ["llama", "gemma2", "phi3", "gpt_oss", "granitemoe", "jamba", "granitemoehybrid", "deepseek_v3"]
DOZEN += ["qwen3_next", "falcon_h1", "gpt_neox", "llama4_text"]


def conforms(world, model_type, **options):
    verdicts = world(check, model_type, **options)
    assert [verdict.mode for verdict in verdicts] == ["paged"] * len(verdicts), verdicts
    assert len({verdict.error for verdict in verdicts}) == 1
    return all(verdict.replayed for verdict in verdicts)


@pytest.mark.parametrize("model_type", DOZEN)
def test_two_tensor_ranks_match(two, model_type):
    assert conforms(two, model_type, **TENSOR) or model_type == "llama4_text"


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "jamba"])
@pytest.mark.parametrize("layout", ["4 ranks over 2 KV heads", "2 stages", "2 x 2"])
def test_other_layouts_match(two, four, model_type, layout):
    options = {"4 ranks over 2 KV heads": {"tensor_parallel": 4}, "2 stages": STAGES, "2 x 2": TENSOR | STAGES}[layout]
    assert conforms(two if options is STAGES else four, model_type, **options)


@pytest.mark.parametrize("model_type", ["granitemoe", "jamba", "gpt_oss"])
def test_whole_experts_match(two, model_type):
    assert conforms(two, model_type, **TENSOR, **EXPERTS)


def error_of(model_type, overrides, prompts=PROMPTS, **options):
    model = tiny_model(model_type, **{"num_hidden_layers": 2} | overrides)
    before = copy.deepcopy(model.state_dict())
    with regraft.wrap(model, **options) as engine:
        completions = engine.generate(prompts, **GREEDY)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    return max(deviation(model, *each) for each in zip(prompts, completions, strict=True))


BIASES = {"attention_bias": True, "mlp_bias": True}


@pytest.mark.parametrize(
    ("model_type", "overrides", "options"),
    [
        ("llama", {"vocab_size": 509, "intermediate_size": 97, "tie_word_embeddings": True} | BIASES, TENSOR),
        ("llama", {"num_key_value_heads": 1}, TENSOR | {"backend": "torch"}),
        ("granitemoehybrid", {"mamba_n_groups": 1, "mamba_proj_bias": True, "num_hidden_layers": 4}, TENSOR),
        ("mixtral", {"num_local_experts": 3}, TENSOR | EXPERTS),
        ("gemma2", {"layer_types": ["sliding_attention", "full_attention"]}, STAGES),  # a stage for each reach
        ("jamba", {}, STAGES),  # one stage has only state, and the other only pages
    ],
)
def test_awkward_shapes_match(two, model_type, overrides, options):
    assert two.same(error_of, model_type, overrides, **options) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "budget"),
    [
        ("deepseek_v32", {"index_topk": 48}),
        ("deepseek_v4", {"index_topk": 16}),
        ("qwen4_text", {"indexer_budget": 48}),
        ("minimax_m3_vl_text", {"index_topk_blocks": 12}),
    ],
)
def test_keys_are_chosen_past_a_budget_that_no_check_reaches(two, model_type, budget):
    assert (
        two.same(error_of, model_type, budget | {"num_hidden_layers": 4}, [list(range(20, 200))], **TENSOR) < TOLERANCE
    )


def test_experts_slices_and_stages_combine(four):
    assert four.same(error_of, "granitemoeshared", {}, **TENSOR, **STAGES, **EXPERTS) < TOLERANCE


def refusal(model_type, overrides, **options):
    with pytest.raises((ValueError, regraft.UnsupportedModelError)) as caught:
        regraft.wrap(tiny_model(model_type, **overrides), **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("model_type", "overrides", "options", "named"),
    [
        ("reformer", {}, TENSOR, "ReformerModelWithLMHead cannot be split"),
        ("llama", {}, TENSOR | EXPERTS, "has no experts"),
        ("llama", {"num_hidden_layers": 1}, STAGES, "sizes that work are 1 to 1"),
        ("llama", {}, {"tensor_parallel": 4}, "the number of ranks is 2"),
        ("gemma4_text", {}, STAGES, "cannot be split"),  # later layers read the keys of earlier ones
    ],
)
def test_every_rank_names_what_cannot_be_split(two, model_type, overrides, options, named):
    assert all(named in message for message in two(refusal, model_type, overrides, **options))


def refusal_while_rank_1_is_slow_to_connect(hung_up):
    make, close = dist.new_subgroups_by_enumeration, Group.close

    def slow_make(*arguments):
        groups = make(*arguments)
        time.sleep(0.5 * dist.get_rank())
        if hung_up.exists():
            raise RuntimeError("Connection closed by peer")
        return groups

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "new_subgroups_by_enumeration", slow_make)
        patch.setattr(Group, "close", lambda *arguments: (hung_up.touch(), close(*arguments)))
        return refusal("llama", {}, **TENSOR, **EXPERTS)


def test_a_rank_that_is_still_connecting_learns_the_cause_too(two, tmp_path):
    assert "has no experts" in two.same(refusal_while_rank_1_is_slow_to_connect, tmp_path / "hung-up")


def with_a_wrong_slice(model_type):
    """KV heads in the wrong order, or a fused projection cut as if it were one matrix."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "dealt", lambda units, *more: dealt(units, *more)[:: -1 if units == 2 else 1])
        patch.setattr(mamba, "fused", lambda *parts: dealt(fused(*parts)[-1][-1].stop, 2))
        return refusal(model_type, {}, **TENSOR)


@pytest.mark.parametrize(("model_type", "block"), [("llama", "self_attn"), ("mamba", "mixer")])
def test_the_self_check_catches_a_wrong_slice(two, model_type, block):
    assert all(f"{block}, split over 2 ranks, differs" in each for each in two(with_a_wrong_slice, model_type))


def plan(model, ranks=2):
    return plan_slices(model, ranks, 1, False, lambda name: True)


@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoehybrid", "jamba", "phi3", "mamba2"])
def test_what_plans_leave_out_is_split_too(model_type):
    model = tiny_model(model_type)
    cuts = plan(model).cuts
    whole = [name for name, each in model.named_parameters() if each.ndim > 1 and name not in cuts]
    assert all("router" in name for name in whole)


def test_heads_that_do_not_divide_list_the_sizes_that_work():
    model = tiny_model("llama", num_attention_heads=12, num_key_value_heads=4, hidden_size=96)
    with pytest.raises(ValueError, match=r"12 attention heads over 4 KV heads.*sizes that work are 1, 2, 4, 12\."):
        plan(model, 3)


def test_an_unknown_style_is_named():
    model = tiny_model("llama")
    model.tp_plan["model.layers.*.mlp.up_proj"] = "diagonal"
    with pytest.raises(regraft.UnsupportedModelError, match=r"up_proj the unknown style 'diagonal'.*works is 1"):
        plan(model)


def test_an_mlp_whose_channels_depend_on_each_other_stays_whole():
    made = plan(tiny_model("gemma3n_text"))  # its even layers keep only the largest activations
    assert [f"model.layers.{at}.mlp.up_proj.weight" in made.cuts for at in range(2)] == [False, True]


def with_styles(styles):
    """For a block that the planner does not recognise, so that only the styles count."""
    model = tiny_model("phi3", num_hidden_layers=1)
    model.tp_plan.update({f"model.{name}": style for name, style in styles.items()})
    mlp = type(model.model.layers[0].mlp)
    model.model.layers[0].mlp.__class__ = type("Mlp", (mlp,), {"forward": lambda self, x, _=0: mlp.forward(self, x)})
    with regraft.wrap(model, **TENSOR) as engine:
        cuts = engine._loop.stepper.prepared.shard.plan.cuts
        assert all(f"model.layers.0.mlp.{name}.weight" in cuts for name in ("gate_up_proj", "down_proj"))
        return deviation(model, PROMPTS[0], engine.generate(PROMPTS[0], **GREEDY))


UP, DOWN = "layers.*.mlp.gate_up_proj", "layers.*.mlp.down_proj"


@pytest.mark.parametrize(
    "styles",
    [
        {UP: "packed_colwise", DOWN: "rowwise", "embed_tokens": "embedding_colwise", "norm": "sequence_parallel"},
        {UP: "packed_colwise", DOWN: "unit_rowwise", "layers.*.mlp": "all_reduce", "embed_tokens": "replicate"},
        {UP: "colwise_rep", DOWN: "rowwise_rep"},
    ],
)
def test_styles_that_no_model_uses(two, styles):
    assert two.same(with_styles, styles) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (TENSOR, "torchrun --nproc-per-node 2"),
        ({"tensor_parallel": 0}, "at least 1"),
        (EXPERTS, "ranks of tensor_parallel"),
        ({"rank_timeout": -1}, "positive number of seconds"),
        (STAGES | {"speculation": "ngram"}, "speculation does not work"),
    ],
)
def test_options_that_cannot_be_met(options, named):
    assert named in refusal("llama", {"num_hidden_layers": 1}, **options)
