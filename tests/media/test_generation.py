"""Pictures, sound and source texts on the paged steps."""

import asyncio
import copy

import pytest
import torch
import transformers

import regraft
from regraft.adapter.media import towers
from tests.conform import TOLERANCE
from tests.conform_media import GREEDY, deviation
from tests.engine.harness import assert_idle, either_mode, gap, ids, paged
from tests.media.harness import assert_matches, request, shared_engine, shared_model
from tests.media_zoo import CORE_TYPES, PLACEHOLDER, batched, sample_video, tiny_model, uncached_logprobs


def text(length):
    return {"input_ids": torch.tensor([ids(length)])}


@pytest.mark.parametrize("model_type", CORE_TYPES)
def test_in_a_mixed_batch_in_chunks_after_preemption_and_on_a_warm_cache(model_type):
    model, requests = shared_model(model_type), [request(model_type, *each) for each in ((0, 0), (1, 1), (0, 2))]
    if not model.config.is_encoder_decoder:
        requests[1:1] = [text(9) | ({"token_type_ids": torch.ones(1, 9).long()} if model_type == "paligemma" else {})]
    # Two prompts fit at first, and not once they have grown.
    lengths = [each["input_ids"].shape[1] if "input_ids" in each else 24 for each in requests]
    engine = paged(model, page_size=4, max_batch_tokens=7, cache_tokens=max(lengths) + lengths[0] + 8)
    assert engine.report.replayed
    assert_matches(engine, model, requests, new_tokens=max(lengths) // 2 + 14 if model_type != "llava_next" else 40)
    assert engine.stats.preemptions
    assert_matches(engine, model, requests[:1])
    (again,) = assert_matches(engine, model, requests[:1])
    assert model.config.is_encoder_decoder or again.cached_tokens > 0 or model_type in ("qwen3_5", "lfm2_vl")
    assert all(isinstance(each, regraft.replay.Replay) for each in engine._loop.stepper.executor._replays.values())


@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl", "gemma3", "mistral3", "qwen2_audio", "whisper", "t5"])
def test_a_processors_batch(model_type):
    model, engine = shared_model(model_type), shared_engine(model_type)
    for seeds in ((0, 1, 0), (2, 1, 3)):  # the second meets a tower that has been shown to take its items apart
        requests = [request(model_type, seed, question) for question, seed in enumerate(seeds)]
        assert_matches(engine, model, requests, given=batched(model_type, model, requests))


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "llava_onevision"])
def test_a_video(model_type):
    model = shared_model(model_type)
    assert_matches(shared_engine(model_type), model, [sample_video(model_type, model), request(model_type)])


@pytest.fixture
def tower_rows(monkeypatch):
    """How many rows the first tensor has, in each call that reaches a tower's own code."""
    seen, original = [], towers.Tower.__call__

    def counting(self, forward, args, kwargs):
        def counted(*args, **kwargs):
            seen.append(len([*args, *kwargs.values()][0]))
            return forward(*args, **kwargs)

        return original(self, counted, args, kwargs)

    monkeypatch.setattr(towers.Tower, "__call__", counting)
    return seen


@pytest.mark.parametrize("model_type", ["llava", "qwen2_vl"])
def test_a_second_question_reuses_the_tower_and_the_prefix_and_another_picture_does_not(model_type, tower_rows):
    model, engine = shared_model(model_type), paged(shared_model(model_type), page_size=2)
    assert_matches(engine, model, [request(model_type)])
    tower_rows.clear()
    (second,) = assert_matches(engine, model, [inputs := request(model_type, question=1)])
    assert not tower_rows
    assert second.cached_tokens > (inputs["input_ids"][0] == PLACEHOLDER).nonzero().max()
    (other,) = assert_matches(engine, model, [request(model_type, seed=1)])
    assert tower_rows
    assert other.cached_tokens <= 4


def test_a_batch_runs_the_tower_once_for_each_new_picture(tower_rows):
    model, engine = shared_model("llava"), paged(shared_model("llava"))
    for seeds in ((0, 1), (2, 1, 2, 3, 3)):
        tower_rows.clear()
        requests = [request("llava", seed) for seed in seeds]
        assert_matches(engine, model, requests, given=batched("llava", model, requests))
    assert set(tower_rows) == {2}


def test_a_tower_that_mixes_its_items_is_never_run_on_a_part_of_them():
    memory, mix = towers.TowerMemory(), lambda frames: frames - frames.mean(0)
    tower, frames = towers.Tower("tower", memory, lambda: mix, 1e-3), torch.randn(3, 4)
    for batch in (frames[[0, 0]], frames, frames[:2], frames):
        assert torch.equal(tower(mix, (batch,), {}), mix(batch))


def test_a_prefix_that_attends_both_ways_is_not_shared_with_another_question():
    engine, model = shared_engine("paligemma"), shared_model("paligemma")
    assert_matches(engine, model, [request("paligemma")])
    assert assert_matches(engine, model, [request("paligemma", question=1)])[0].cached_tokens == 0


@pytest.mark.parametrize("model_type", ["t5", "whisper"])
def test_samples_and_later_calls_share_the_keys_of_a_source(model_type, monkeypatch):
    model, engine, written = shared_model(model_type), paged(shared_model(model_type), page_size=4), []
    executor, write = engine._loop.stepper.executor, engine._loop.stepper.executor.write_sources
    monkeypatch.setattr(executor, "write_sources", lambda states, pages: (written.extend(states), write(states, pages)))
    options = GREEDY | {"temperature": 1.0, "seed": 0, "num_return_sequences": 3, "max_new_tokens": 6}
    for _ in range(2):
        for completion in engine.generate(request(model_type), **options):
            assert deviation(model, request(model_type), completion) < TOLERANCE
    assert len(written) == 1


def test_t5_beyond_the_reach_of_its_bias():
    model = shared_model("t5")
    assert_matches(shared_engine("t5"), model, [text(150)], new_tokens=140)


@pytest.mark.parametrize("model_type", ["m2m_100", "marian"])
def test_a_pad_token_in_the_decoder_gets_the_position_that_generate_gives_it(model_type):
    model, inputs = shared_model(model_type), request(model_type)
    options = {"max_new_tokens": 5, "prefix_allowed_tokens_fn": lambda _, row: [0] if len(row) == 2 else [7]}
    stock = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    targets = stock.sequences[0, 1:]
    expected = torch.cat(stock.logits).log_softmax(-1)[range(5), targets]
    assert gap(shared_engine(model_type).score(inputs, targets.tolist())[0].logprobs, expected) < TOLERANCE


@pytest.mark.parametrize("model_type", ["qwen2_vl", "whisper", "bart"])
def test_score_and_embed(model_type):
    model, engine, inputs = shared_model(model_type), shared_engine(model_type), request(model_type)
    tokens = torch.tensor(ids(6))
    expected = uncached_logprobs(model, inputs, tokens)[range(6), tokens]
    assert gap(engine.score(inputs, tokens.tolist())[0].logprobs, expected) < TOLERANCE
    with torch.no_grad():
        body = model.get_encoder() if model.config.is_encoder_decoder else model.model
        assert gap(engine.embed(inputs, pooling=None)[0], body(**inputs)[0][0]) < TOLERANCE


@pytest.mark.parametrize("model_type", ["qwen2_vl", "marian"])
def test_streams_and_speculation(model_type):
    model, inputs = shared_model(model_type), request(model_type)
    engine = paged(model, speculation="ngram")
    (expected,) = assert_matches(engine, model, [inputs], new_tokens=30)

    async def streamed():
        return [token async for piece in engine.astream(inputs, max_new_tokens=30) for token in piece.token_ids]

    assert asyncio.run(streamed()) == expected.token_ids


@pytest.mark.parametrize("model_type", ["qwen3_vl", "t5", "bart", "whisper"])
def test_new_weights_reach_the_towers_the_positions_and_the_bias_with_no_rebuild(model_type):
    model = tiny_model(model_type)
    engine = paged(model)
    assert_matches(engine, model, [request(model_type)])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.3 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))
    assert_matches(engine, model, [request(model_type)])
    assert engine._loop.lifecycle.builds == 1


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "t5"])
def test_bfloat16_and_the_torch_backend(model_type):
    model, inputs = shared_model(model_type), request(model_type)
    assert_matches(paged(model, backend="torch", max_batch_tokens=7), model, [inputs])
    narrow = copy.deepcopy(model).bfloat16()
    assert_matches(paged(narrow), copy.deepcopy(narrow).float(), [inputs], tolerance=0.3)


@pytest.mark.parametrize(("model_type", "targets"), [("llava", ["q_proj", "linear_1"]), ("t5", ["q", "k", "v"])])
def test_an_adapter_reaches_the_towers_of_its_own_requests(model_type, targets, tmp_path):
    import peft

    model, inputs = shared_model(model_type), request(model_type)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    engine = paged(model)
    engine.load_adapter(tmp_path, "tuned")
    samplings = [regraft.Sampling(adapter="tuned"), regraft.Sampling()]
    first, second = engine.generate([inputs, inputs], samplings, max_new_tokens=4, **GREEDY)
    assert deviation(tuned.merge_and_unload(), inputs, first) < TOLERANCE < deviation(model, inputs, first)
    assert deviation(model, inputs, second) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "name", "mode"),
    [
        ("llava", "model.language_model.layers.0", "paged"),
        ("llava", "model.multi_modal_projector.linear_1", "fallback"),
        ("llava", "model.language_model.embed_tokens", "fallback"),
        ("t5", "encoder.final_layer_norm", "fallback"),
    ],
)
def test_a_hook_sees_the_media(model_type, name, mode):
    model, inputs = tiny_model(model_type), request(model_type)
    engine = either_mode(model)
    with model.get_submodule(name).register_forward_pre_hook(lambda _, args: (args[0] - args[0].sign(), *args[1:])):
        with pytest.warns(match="has a hook") if mode == "fallback" else torch.no_grad():
            assert_matches(engine, model, [inputs])
        assert engine.report.mode == mode
    assert_matches(engine, model, [inputs])
    assert engine.report.mode == "paged"


def test_media_that_the_steps_cannot_take_put_the_engine_in_fallback_mode_unless_it_is_strict():
    model, inputs = shared_model("mllama"), request("mllama")
    with pytest.raises(regraft.UnsupportedModelError, match="which of its layers run"):
        paged(model).generate(inputs)
    engine = regraft.wrap(model)
    with pytest.warns(match="which of its layers run"):
        assert_matches(engine, model, [inputs])
    assert engine.report.mode == "fallback"


def test_the_self_check_covers_a_tower(monkeypatch):
    from regraft.adapter import switch

    attention = switch.plain_attention
    monkeypatch.setattr(switch, "plain_attention", lambda *args: 1.1 * attention(*args))
    with pytest.raises(regraft.UnsupportedModelError, match="vision_tower gives other features"):
        paged(shared_model("llava")).generate(request("llava"))


def without_first(inputs, token):
    at = inputs["input_ids"][0].tolist().index(token)
    return inputs | {name: inputs[name][:, torch.arange(inputs[name].shape[1]) != at] for name in TOKENS & {*inputs}}


TOKENS = {"input_ids", "attention_mask"}
SPOILT = {
    "a placeholder too few": ("llava", lambda x: without_first(x, PLACEHOLDER), "cannot read it"),
    "one that the model does not count": ("idefics3", lambda x: without_first(x, PLACEHOLDER), "cannot read it"),
    "no placeholder": ("idefics3", lambda x: x | text(x["input_ids"].shape[1]), "do not match"),
    "no picture": ("llava", lambda x: {"input_ids": x["input_ids"]}, "placeholder 508 and no media"),
    "NaN": ("llava", lambda x: x | {"pixel_values": x["pixel_values"] * torch.nan}, "pixel_values holds NaN"),
    "other channels": ("llava", lambda x: x | {"pixel_values": x["pixel_values"][:, :2]}, "cannot read it"),
    "too large": ("llava", lambda x: x | {"pixel_values": torch.zeros(()).expand(1, 3, 10**4, 10**4)}, "the limit is"),
    "an unknown input": ("llava", lambda x: x | {"depth_map": torch.ones(1, 4)}, "depth_map"),
    "an option": ("llava", lambda x: x | {"max_new_tokens": 3}, "max_new_tokens among the model's inputs"),
    "a long sound": ("whisper", lambda x: {"input_features": x["input_features"].repeat(1, 1, 3)}, "cannot read it"),
    "timestamps": ("whisper", lambda x: x | {"return_token_timestamps": True}, "use regraft.patch"),
    "a setting": ("t5", lambda x: x | {"forced_bos_token_id": 5}, "generation_config"),
    "positions": ("llava", lambda x: x | {"position_ids": x["input_ids"] * 0}, "its position_ids"),
    "a rate": ("whisper", lambda x: x | {"sampling_rate": 8000}, "sampling_rate"),
    "text for a speech model": ("whisper", lambda x: ids(4), "reads input_features"),
}


@pytest.mark.parametrize(("model_type", "spoil", "cause"), SPOILT.values(), ids=SPOILT)
def test_bad_media_are_refused_with_their_index_before_any_step(model_type, spoil, cause):
    engine, good = shared_engine(model_type), request(model_type)
    steps = engine.stats.steps
    with pytest.raises(regraft.RequestError, match=cause) as error:
        engine.generate([good, spoil(good), good], max_new_tokens=2)
    assert (error.value.indices, engine.stats.steps, engine.report.mode) == ([1], steps, "paged")
    assert_idle(engine)


def test_a_source_that_the_cache_cannot_hold_is_refused():
    with pytest.raises(regraft.RequestError, match="needs 24 tokens of the cache, which holds 16"):
        paged(shared_model("whisper"), cache_tokens=16).generate(request("whisper"))


def test_equal_tiles_are_remembered_too():
    calls, tiles = [], torch.ones(3, 4)
    tower = towers.Tower("tower", towers.TowerMemory(), lambda: torch.neg, 1e-3)
    for _ in range(2):
        assert torch.equal(tower(lambda x: calls.append(x) or -x, (tiles,), {}), -tiles)
    assert len(calls) == 1


@pytest.mark.parametrize("num_beams", [1, 2])
def test_the_eos_token_that_a_models_own_generate_chooses(num_beams):
    model, inputs = tiny_model("blip"), request("blip")
    model.config.text_config.sep_token_id = model.generate(**copy.deepcopy(inputs), max_new_tokens=3)[0, -2].item()
    expected = model.generate(**copy.deepcopy(inputs), max_new_tokens=8, num_beams=num_beams)
    (completion,) = either_mode(model).generate(inputs, max_new_tokens=8, num_beams=num_beams)
    assert completion.token_ids == expected[0, inputs["input_ids"].shape[1] - 1 :].tolist()
    assert num_beams > 1 or completion.finish_reason == "eos"


def test_a_tower_that_drops_its_padding_never_gives_one_item_the_rows_of_another():
    def unpadded(items):
        return items[items[:, :, 0] > 0]

    tower, items = towers.Tower("tower", towers.TowerMemory(), lambda: unpadded, 1e-3), torch.rand(4, 6, 2) + 1
    items[3, 4:] = 0
    for numbers in ([0, 1], [2, 3], [3, 2], [2], [0, 1]):
        assert torch.equal(tower(unpadded, (items[numbers],), {}), unpadded(items[numbers]))


def test_a_prompt_that_ends_inside_a_picture_with_several_axes_is_refused():
    inputs = request("qwen2_vl")
    end = (inputs["input_ids"][0] == PLACEHOLDER).nonzero().max() + 1
    cut = inputs | {name: inputs[name][:, :end] for name in (*TOKENS, "mm_token_type_ids")}
    with pytest.raises(regraft.RequestError, match="ends inside a picture"):
        shared_engine("qwen2_vl").generate(cut)


def test_a_model_whose_own_answer_depends_on_padding_stays_paged():
    model, requests = shared_model("llama4"), [request("llama4", seed, seed) for seed in (0, 1)]
    assert_matches(paged(model), model, requests, given=batched("llama4", model, requests))


@pytest.mark.filterwarnings("ignore:regraft runs")
@pytest.mark.never_paged
def test_bad_media_in_fallback_mode_are_refused_with_their_index():
    engine, good = regraft.wrap(shared_model("mistral_large4")), request("mistral_large4")
    tokens = good["input_ids"]
    few, many = tokens.clone(), tokens.clone()
    few[0, 4], many[0, 2] = 7, PLACEHOLDER
    none = tokens.masked_fill(tokens == PLACEHOLDER, 7)
    for spoilt in ([few, many], [none]):
        with pytest.raises(regraft.RequestError) as error:
            engine.generate([good, *(good | {"input_ids": each} for each in spoilt)], max_new_tokens=2, progress=False)
        assert error.value.indices == [1]


@pytest.mark.parametrize("model_type", ["llava", "whisper"])
def test_truncation_leaves_a_processors_output_as_it_is(model_type):
    engine, inputs = shared_engine(model_type), batched(model_type, shared_model(model_type), [request(model_type)] * 2)
    assert torch.equal(engine.embed(inputs, "mean", truncation=True), engine.embed(inputs, "mean"))
    assert engine.score(inputs, [[7, 8], [9]], truncation=True) == engine.score(inputs, [[7, 8], [9]])


def test_an_encoder_decoder_with_no_head_embeds():
    model = shared_model("bart").model
    with torch.no_grad():
        expected = model.encoder(**text(5))[0][0]
    assert gap(either_mode(model).embed(ids(5), None)[0], expected) < TOLERANCE


def test_a_model_that_neither_reads_nor_writes_text_is_refused():
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    with pytest.raises(regraft.UnsupportedModelError, match="does not read tokens"):
        regraft.patch(transformers.ViTModel(config))
