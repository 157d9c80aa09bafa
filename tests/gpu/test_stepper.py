import copy
import gc
import weakref

import pytest
import torch

import regraft
from regraft import Sampling
from regraft.kernels import draws
from regraft.runtime.sizing import run_largest_step
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, assert_idle, assert_matches, ids, paged, scores_of
from tests.gpu.harness import ON_GPU, SMALL, executor_of, on_triton, reference, shared_engine
from tests.kernels.triton.harness import DEVICE
from tests.zoo import tiny_model

ARCHITECTURES = ["llama", "gemma2", "gpt_oss", "granitemoe", "jamba", "granitemoehybrid", "qwen3_next", "deepseek_v3"]

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def test_each_step_is_launched_before_the_last_one_is_waited_for(monkeypatch):
    engine, events, download = shared_engine("llama"), [], draws.download
    graphs = executor_of(engine).replay(True).graphs
    decode = graphs.run

    def watched_download(source):
        arrival = download(source)
        events.append(tuple(source.shape))
        return lambda: events.append("wait") or arrival()

    monkeypatch.setattr(draws, "download", watched_download)
    monkeypatch.setattr(graphs, "run", lambda *args: events.append("launch") or decode(*args))
    assert_matches(engine, reference("llama"), [ids(2)], new_tokens=4)
    copy_back = (1, 5)  # one row of five numbers
    decoding = ["launch", copy_back, *["launch", "wait", copy_back] * 3, "wait"]
    assert events == decoding


def test_requests_that_end_or_wait_beside_a_step_in_flight():
    """One ends at an EOS that the host sees a step late, and a fifth takes its place. Pages run out on the way."""
    model, prompts = reference("llama"), [ids(3, seed) for seed in range(5)]
    settings = {"max_new_tokens": 7, "logprobs": True, "repetition_penalty": 1.3, "temperature": 0.8, "top_p": 0.9}
    sampling = [Sampling(seed=seed, **settings) for seed in range(5)]
    with paged(model, backend="torch") as plain:
        third = plain.generate(prompts[1], sampling[1]).token_ids[2]
        sampling[1] = Sampling(seed=1, eos_token_id=third, **settings)
        expected = plain.generate(prompts, sampling, progress=False)
    engine = on_triton(model, cache_tokens=20)
    actual = engine.generate(prompts, sampling, progress=False)
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
    assert actual[1].finish_reason == "eos"
    assert engine.stats.preemptions
    assert engine.stats.generated_tokens == sum(len(each.token_ids) for each in actual)
    assert max(deviation(model, *pair, greedy=False) for pair in zip(prompts, actual, strict=True)) < TOLERANCE
    assert_idle(engine)


@pytest.mark.parametrize("model_type", ["llama", "jamba"])
def test_requests_that_want_only_tokens_get_the_same_ones(model_type):
    engine, prompts = shared_engine(model_type), [ids(3), ids(2)]

    def tokens(logprobs):
        sampling = [Sampling(max_new_tokens=4, temperature=heat, seed=1, logprobs=logprobs) for heat in (0, 1.5)]
        return [each.token_ids for each in engine.generate(prompts, sampling, progress=False)]

    assert tokens(logprobs=False) == tokens(logprobs=True)


def test_a_queue_is_served_beside_steps_in_flight():
    model, prompts = reference("llama"), [ids(2, seed) for seed in range(19)]
    sampling = [Sampling(max_new_tokens=2 + min(at, 2), temperature=0, logprobs=True) for at in range(19)]
    engine = on_triton(model, max_requests=16, max_batch_tokens=32, cache_tokens=256)
    completions = engine.generate(prompts, sampling, progress=False)
    assert [len(each.token_ids) for each in completions] == [each.max_new_tokens for each in sampling]
    assert max(deviation(model, *pair) for pair in zip(prompts, completions, strict=True)) < TOLERANCE
    assert_idle(engine)


def test_a_stream_that_is_dropped_with_a_step_in_flight():
    engine = shared_engine("llama")
    pieces = engine.stream(ids(2), max_new_tokens=9, temperature=0)
    next(pieces), next(pieces)
    assert engine._loop.stepper.tickets
    pieces.close()
    assert_matches(engine, reference("llama"), [ids(3)], new_tokens=2)


def test_hooks_scores_and_a_release_between_calls():
    engine, model, seen = shared_engine("llama"), reference("llama"), []
    with engine.model.model.norm.register_forward_hook(lambda module, args, out: seen.append(out.shape[1])):
        assert_matches(engine, model, [ids(3)], new_tokens=3)
        assert executor_of(engine).status(engine._loop.stepper.prepared.hooks).decode_steps.endswith("on model.norm")
    assert seen == [3, 1, 1]
    engine.release()
    assert executor_of(engine)._storage is None
    completion = assert_matches(engine, model, [ids(3)], new_tokens=3)[0]
    assert engine.score(ids(3), completion.token_ids).logprobs == pytest.approx(completion.logprobs, abs=TOLERANCE)


def test_adapters_reach_the_graphs(tmp_path):
    from tests.adapter.test_lora import trained

    model, prompts = reference("llama"), [ids(2), ids(3)]
    tuned, engine = trained(model, tmp_path, target_modules=["v_proj"]), on_triton(model)
    engine.load_adapter(tmp_path, "tuned")
    sampling = [
        Sampling(adapter=name, max_new_tokens=n, temperature=0, logprobs=True) for name, n in (("tuned", 3), (None, 4))
    ]
    for each in zip((tuned, model), prompts, engine.generate(prompts, sampling, progress=False), strict=True):
        assert deviation(*each) < TOLERANCE
    assert executor_of(engine).replay(True, adapters=True).graphs._graphs


def test_rotary_frequencies_that_follow_the_length_reach_the_graphs():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny_model("llama", **SMALL["llama"], max_position_embeddings=4, rope_parameters=rope)
    engines = on_triton(model, max_length=16), paged(model, backend="torch", max_length=16)
    actual, expected = (engine.generate(ids(3), max_new_tokens=4, **GREEDY) for engine in engines)
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)
    assert engines[0].report.kernels.endswith("graphs")


def test_wrap_shares_the_weights():
    engine = shared_engine("jamba")
    shared = {parameter.data_ptr() for parameter in engine.model.parameters()}
    modules = list(engine._loop.stepper.prepared.model.module.modules())
    products = [module.operation for module in modules if hasattr(module, "operation")]
    products += [
        each for module in modules if hasattr(module, "grouped") for each in (module.grouped.up, module.grouped.down)
    ]
    assert len(products) > 10
    assert {product.weight.data.data_ptr() for product in products} <= shared


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("failing", "advice"),
    [("run", r"a step.*max_batch_tokens \(now 16\)"), ("_allocate", "its cache.*cache_tokens")],
)
def test_running_out_of_memory_names_the_option_and_leaves_the_engine_usable(failing, advice, monkeypatch):
    engine = shared_engine("llama")
    if failing == "_allocate":
        engine.release()
    with monkeypatch.context() as patch:
        patch.setattr(executor_of(engine), failing, out_of_memory)
        with pytest.raises(torch.OutOfMemoryError, match=advice):
            engine.generate(ids(2), max_new_tokens=3, **GREEDY)
    assert_matches(engine, reference("llama"), [ids(2)], new_tokens=2)
    assert engine.report.replayed


def test_the_largest_step_has_all_tokens_and_logit_rows(monkeypatch):
    model, shapes = shared_engine("jamba")._loop.stepper.prepared.model, []
    execute = model.backend.execute
    monkeypatch.setattr(model.backend, "execute", lambda op, *x: shapes.append(x[0].shape[0]) or execute(op, *x))
    with torch.no_grad():
        run_largest_step(model, 5, 3)
    assert (shapes[0], shapes[-1]) == (5, 3)


def with_every_expert(model_type):
    """Rounding tips a router's near ties, in transformers too, and one such token changes the mean error tenfold."""
    config = tiny_model(model_type).config.to_dict()
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next((config[name] for name in names if name in config), None)
    overrides = {"num_experts_per_tok": experts, "topk_group": config.get("n_group")}
    return tiny_model(model_type, **{name: value for name, value in overrides.items() if value})


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures_on_the_gpu(model_type, dtype):
    """In 16 bits, the error may be that of transformers itself in that dtype, on the same tokens."""
    model = tiny_model(model_type) if dtype == torch.float32 else with_every_expert(model_type).to(dtype)
    exact, prompts = copy.deepcopy(model).float(), [ids(length) for length in (2, 7, 21, 73, 300)]
    with regraft.wrap(model.to(DEVICE), strict=True, max_batch_tokens=24, cache_tokens=4096) as engine:
        completions = engine.generate(prompts, max_new_tokens=40, ignore_eos=True, **GREEDY)
        assert "decode steps: CUDA graphs" in engine.report.kernels
    pairs = list(zip(prompts, completions, strict=True))
    if dtype == torch.float32:
        assert max(deviation(exact, *pair) for pair in pairs) < TOLERANCE
        return
    expected, stock = (
        torch.cat([scores_of(each, prompt + completion.token_ids)[len(prompt) - 1 :] for prompt, completion in pairs])
        for each in (exact, model)
    )
    actual = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    assert (actual - expected).abs().mean() < 2 * (stock - expected).abs().mean()


@needs_gpu
def test_a_step_that_does_not_fit_on_the_gpu():
    model = tiny_model("llama", num_hidden_layers=1, intermediate_size=8192).to(DEVICE)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (400 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match="max_batch_tokens"):
            regraft.wrap(model, max_batch_tokens=1 << 14, cache_tokens=128)
        with regraft.wrap(model, max_batch_tokens=64, cache_tokens=128) as engine:
            assert_matches(engine, copy.deepcopy(model).cpu())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_draft_model_is_replayed_from_graphs():
    model = reference("llama")
    engine = on_triton(model, speculation=regraft.Draft(copy.deepcopy(model).to(DEVICE)))
    assert_matches(engine, model, [ids(3)], new_tokens=6)
    assert engine.stats.accepted_tokens == engine.stats.proposed_tokens > 0
    assert engine._loop.stepper._proposer._executor.replay(True).graphs._graphs


def test_the_fused_step_is_described_with_its_row_programs():
    text = shared_engine("llama").describe_step()
    assert "RowProgram[add pow mean add rsqrt mul mul](" in text
    assert "RotaryCacheWrite(" in text


def test_a_model_is_recorded_for_steps_longer_than_its_table_of_positions():
    model = tiny_model("opt", max_position_embeddings=32, num_hidden_layers=1)
    assert on_triton(model, max_batch_tokens=64).report.replay_reason is None


def test_a_step_that_ran_ahead_does_not_outlive_its_call():
    class Idle:
        def __call__(self, input_ids, scores):
            return scores

    engine, processor = shared_engine("llama"), Idle()
    tokens, alive = engine.generate([5, 6], max_new_tokens=3).token_ids, weakref.ref(processor)
    assert engine.generate([5, 6], eos_token_id=tokens[2], logits_processor=processor).finish_reason == "eos"
    del processor
    gc.collect()
    assert alive() is None


def test_the_report_takes_no_memory_back_after_a_release():
    engine = on_triton(reference("llama"))
    before = engine.report
    engine.release()
    assert (engine.report.replayed, engine.report.kernels) == (True, before.kernels)
    assert executor_of(engine)._storage is None
    assert "RowProgram" in engine.describe_step()
