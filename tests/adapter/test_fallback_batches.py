"""In fallback mode requests share their passes, and each still gets what it gets alone."""

import functools

import peft
import pytest
import torch
import transformers

import regraft
from regraft.adapter.fallback.decoding import Decoding
from regraft.adapter.fallback.inputs import Inputs, Origin
from regraft.adapter.fallback.model import Run
from tests import conform_media, media_zoo
from tests.adapter.test_fallback import encoder_decoder
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, all_logprobs, assert_matches, either_mode, gap, ids, scores_of, shared_model
from tests.engine.test_loop import Interrupter, assert_same
from tests.zoo import VOCAB, _randomise, tiny_model

PROMPTS = [ids(2), ids(7), ids(7, 1), ids(19)]
QUIET = {"progress": False}

pytestmark = pytest.mark.never_paged


@pytest.fixture
def passes(monkeypatch):
    """The rows of each decoding pass that is not a check's."""
    seen, models, forward, make = [], [], Run._forward, Decoding.__init__

    def counting(self, count):
        if self._owner in models:
            seen.append(self.rows)
        return forward(self, count)

    def noting(self, batching, sources):
        models.append(batching.model)
        make(self, batching, sources)

    monkeypatch.setattr(Decoding, "__init__", noting)
    monkeypatch.setattr(Run, "_forward", counting)
    return seen


def limits(*counts):
    return [regraft.Sampling(max_new_tokens=count, temperature=0, logprobs=True, ignore_eos=True) for count in counts]


def assert_each_matches(engine, model, prompts, counts):
    completions = engine.generate(prompts, limits(*counts), **QUIET)
    assert [len(each.token_ids) for each in completions] == list(counts)
    assert max(deviation(model, *each) for each in zip(prompts, completions, strict=True)) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "rows"),
    [
        ("bloom", [4, 3, 2, 1]),
        ("recurrent_gemma", [1, 2, 2, 2, 1, 1, 1, 1]),  # padding changes it, and its rows cannot be dropped
        ("rwkv", [1] * 10),  # its rows mix in a decoding pass
    ],
)
def test_rows_share_passes_as_far_as_the_model_allows(model_type, rows, passes):
    assert_each_matches(either_mode(tiny_model(model_type)), shared_model(model_type), PROMPTS, (1, 2, 3, 4))
    assert passes == rows


def test_the_check_is_in_float32(passes):
    either_mode(tiny_model("bloom").bfloat16()).generate(PROMPTS, max_new_tokens=1, **QUIET)
    either_mode(tiny_model("git").bfloat16()).generate(PROMPTS, max_new_tokens=1, **QUIET)
    assert passes == [4, 1, 2, 1]


def test_padding_that_matters_only_in_long_rows():
    assert_each_matches(either_mode(model := tiny_model("minimax_m3_vl_text")), model, [ids(33), ids(40)], (2, 2))


def test_scores_and_hidden_states():
    engine = either_mode(model := shared_model("bloom"))
    scores = engine.score([each[:2] for each in PROMPTS[1:]], [each[2:] for each in PROMPTS[1:]], **QUIET)
    states = engine.embed(PROMPTS, None, **QUIET)
    assert engine.stats.steps == 2
    for prompt, score, hidden in zip(PROMPTS[1:], scores, states[1:], strict=True):
        assert gap(score.logprobs, scores_of(model, prompt)[1:]) < TOLERANCE
        assert gap(hidden, model.transformer(torch.tensor([prompt]))[0][0]) < TOLERANCE


def test_an_encoder_decoder_pads_both_sides():
    engine, targets = either_mode(model := encoder_decoder("T5")), [ids(4), ids(1), ids(6), ids(2)]
    scores = engine.score(PROMPTS, targets, **QUIET)
    completions = engine.generate(PROMPTS, limits(3, 1, 2, 3), **QUIET)
    assert engine.stats.steps == 1 + 3
    for prompt, output in zip(PROMPTS * 2, scores + completions, strict=True):
        logits = model(torch.tensor([prompt]), labels=torch.tensor([output.token_ids])).logits[0]
        assert gap(output.logprobs, logits.log_softmax(-1)[range(len(logits)), output.token_ids]) < TOLERANCE


def test_an_encoder_applies_token_types():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    _randomise(model := transformers.BertModel(transformers.BertConfig(vocab_size=VOCAB, **sizes)).eval())
    pairs = [{"input_ids": each, "token_type_ids": [0] + [1] * (len(each) - 1)} for each in PROMPTS]
    engine = either_mode(model)
    for pair, hidden in zip(pairs, engine.embed(pairs, None, **QUIET), strict=True):
        assert gap(hidden, model(**{name: torch.tensor([x]) for name, x in pair.items()})[0][0]) < TOLERANCE
    assert engine.stats.steps == 1


def test_embeddings_as_prompts(passes):
    engine = either_mode(model := shared_model("bloom"))
    prompts = [model.get_input_embeddings()(torch.tensor(each)).detach() for each in PROMPTS]
    for prompt, completion in zip(PROMPTS, engine.generate(prompts, max_new_tokens=2, **GREEDY), strict=True):
        assert deviation(model, prompt, completion) < TOLERANCE
    assert passes == [4, 4]


def test_padding_does_not_push_a_row_past_the_positions():
    engine = either_mode(model := tiny_model("gpt_neo", max_position_embeddings=32))
    assert_each_matches(engine, model, [ids(28), ids(3), ids(5)], (4, 12, 12))


def test_a_long_row_does_not_change_its_neighbours_frequencies():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    engine = either_mode(tiny_model("llama", rope_parameters=rope, max_position_embeddings=24))
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=24)
    short, _ = engine.generate([ids(12), ids(20)], limits(10, 14), **QUIET)
    assert deviation(model, ids(12), short) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"max_requests": 3}, [3, 1]), ({"max_batch_tokens": 14}, [2, 1, 1]), ({"cache_tokens": 24}, [3, 1])],
)
def test_a_batch_is_bounded(options, rows, passes):
    assert_each_matches(either_mode(model := shared_model("bloom"), **options), model, PROMPTS, (1,) * 4)
    assert passes == rows


def test_similar_lengths_go_together(passes):
    either_mode(shared_model("bloom")).generate([ids(3), ids(120), ids(4), ids(110)], max_new_tokens=1, **QUIET)
    assert passes == [2, 2]


def test_a_batch_that_outgrows_the_cache_sheds_rows(monkeypatch):
    monkeypatch.setattr("regraft.runtime.fallback._EXPECTED_OUTPUT", 1)
    engine = either_mode(model := shared_model("bloom"), cache_tokens=30)
    assert_each_matches(engine, model, PROMPTS[:3], (8, 8, 8))
    assert engine.stats.preemptions


@pytest.mark.parametrize("model_type", ["bloom", "recurrent_gemma"])
def test_samples_are_those_of_one_request_at_a_time(model_type):
    settings = {"max_new_tokens": 4, "num_return_sequences": 3, "temperature": 2, "seed": 0, **QUIET}
    batched, alone = (
        either_mode(tiny_model(model_type), max_requests=count).generate(PROMPTS[:2], **settings) for count in (8, 1)
    )
    assert [each.token_ids for each in batched] == [each.token_ids for each in alone]


def test_an_error_goes_only_to_its_request(monkeypatch):
    engine, forward = either_mode(model := shared_model("bloom")), Run._forward

    def failing(self, count):
        if count and (self._ids == VOCAB - 1).any():
            raise KeyError("unlucky")
        return forward(self, count)

    monkeypatch.setattr(Run, "_forward", failing)
    faulty = engine.as_completed([[5, VOCAB - 1], [6]], limits(3, 1), **QUIET)
    assert next(faulty).index == 1
    stream = engine.stream([VOCAB - 1, 8], max_new_tokens=3)
    assert_matches(engine, model, PROMPTS)
    for failed in (faulty, stream):
        with pytest.raises(KeyError, match="unlucky"):
            list(failed)


def test_a_restart_with_outputs_of_different_lengths_and_a_withdrawal(passes):
    engine = either_mode(model := shared_model("bloom"))
    first, gone = (engine.stream(each, limits(6)[0]) for each in PROMPTS[:2])
    next(first), next(first), next(first)
    rest = engine.as_completed(PROMPTS[2:], limits(7, 1), **QUIET)
    engine.release()
    next(gone)
    gone.close()
    assert deviation(model, PROMPTS[0], list(first)[-1].completion) < TOLERANCE
    assert max(deviation(model, PROMPTS[2 + each.index], each) for each in rest) < TOLERANCE
    assert max(passes) > 1


def test_an_interrupt_in_a_batch_costs_its_requests_nothing():
    engine, samplings = either_mode(shared_model("bloom")), limits(1, 3, 2, 3)
    expected, loop = engine.generate(PROMPTS, samplings, **QUIET), engine._loop
    for line in range(1, 10_000, 37):
        requests, _ = engine.request_builder().generate(PROMPTS, samplings)
        loop.submit(requests)
        interrupted = Interrupter(line, ("adapter/fallback/", "runtime/fallback.py")).run(
            lambda: [loop.advance(bool) for _ in range(2)]
        )
        for _ in range(3):
            loop.advance(bool)
        assert_same([request.result() for request in requests], expected)
        if not interrupted:
            break
    assert line > 300


def test_requests_with_different_adapters_take_turns(tmp_path, passes):
    config = peft.LoraConfig(target_modules=["query_key_value"], init_lora_weights=False)
    (adapted := peft.get_peft_model(tiny_model("bloom"), config).eval()).save_pretrained(tmp_path)
    engine = either_mode(model := shared_model("bloom"))
    engine.load_adapter(tmp_path, "tuned")
    samplings = [regraft.Sampling(adapter=name) for name in (None, "tuned") * 2]
    completions = engine.generate(PROMPTS, samplings, max_new_tokens=1, **GREEDY)
    assert max(deviation(*each) for each in zip((model, adapted) * 2, PROMPTS, completions, strict=True)) < TOLERANCE
    assert passes == [2, 2]


def test_hooks_see_one_request_at_a_time():
    engine, seen = either_mode(model := tiny_model("bloom")), []
    model.lm_head.register_forward_hook(lambda module, args, out: seen.append((out.shape[:2], engine.rows)))
    engine.generate([ids(2), ids(1)], max_new_tokens=2, **QUIET)
    assert seen == [((1, 2), [(0, 0), (0, 1)]), ((1, 1), [(0, 2)]), ((1, 1), [(1, 0)]), ((1, 1), [(1, 1)])]


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["bloom", "mamba", "recurrent_gemma", "rwkv"])
def test_rows_can_be_repeated_and_reordered_in_any_model(model_type):
    engine, sequences = either_mode(tiny_model(model_type)), [ids(5), ids(5, 1)]
    decoding = Decoding(engine._loop.stepper.batching, [Origin(Inputs.of_text(each, True)) for each in sequences])
    for step, rows in enumerate([[1, 0, 1], [2, 2, 0], [2, 0], [1], [0]]):
        expected = torch.stack([all_logprobs(shared_model(model_type), each)[-1] for each in sequences])
        assert gap(decoding.logits().log_softmax(-1), expected) < TOLERANCE
        decoding.select(rows)
        decoding.append(tokens := ids(len(rows), step))
        sequences = [[*sequences[row], token] for row, token in zip(rows, tokens, strict=True)]


@functools.cache
def with_media(model_type):
    """A model, an engine on a copy of it, and three requests of different lengths."""
    model = media_zoo.tiny_model(model_type)
    requests = [media_zoo.sample_inputs(model_type, model, seed, question=n) for seed, n in enumerate([0, 2, 1])]
    return model, either_mode(media_zoo.tiny_model(model_type)), requests


def assert_own_answers(model, requests, outputs):
    for inputs, output in zip(requests, outputs, strict=True):
        assert conform_media.deviation(model, inputs, output) < TOLERANCE


@pytest.mark.parametrize("model_type", ["llava", "qwen2_vl", "paligemma", "blip-2", "whisper"])
def test_media_in_a_list_and_in_a_batch(model_type, passes):
    model, engine, requests = with_media(model_type)
    for given in (requests, media_zoo.batched(model_type, model, requests)):
        assert_own_answers(model, requests, engine.generate(given, limits(1, 3, 2), **QUIET))
    assert passes == [3, 2, 1] * 2
    assert_own_answers(model, requests, engine.score(requests, [[5, 9], [7, 8, 30, 41], [44]], **QUIET))


def test_samples_of_a_batch_share_its_prompts(passes):
    model, engine, requests = with_media("qwen2_vl")
    settings = {"max_new_tokens": 2, "num_return_sequences": 2, "temperature": 2, "logprobs": True, **QUIET}
    samples = engine.generate(media_zoo.batched("qwen2_vl", model, requests), **settings)
    assert_own_answers(model, [each for each in requests for _ in range(2)], samples)
    assert passes == [3, 6]


def padded_on_the_right(batch):
    shifts = (1 - batch["attention_mask"]).sum(1).tolist()
    names = [name for name in batch if name.endswith(("_ids", "attention_mask"))]
    return batch | {name: torch.stack([x.roll(-n) for x, n in zip(batch[name], shifts, strict=True)]) for name in names}


def test_a_batch_that_is_padded_on_the_right():
    model, engine, requests = with_media("qwen2_vl")
    batch = padded_on_the_right(media_zoo.batched("qwen2_vl", model, requests))
    assert_own_answers(model, requests, engine.generate(batch, limits(2, 2, 2), **QUIET))
    for inputs, hidden in zip(requests, engine.embed(batch, None, **QUIET), strict=True):
        assert gap(hidden, model.model(**inputs)[0][0]) < TOLERANCE
    with pytest.raises(regraft.RequestError, match="position_ids, so they must be padded on the left"):
        engine.generate(batch | {"position_ids": batch["attention_mask"].cumsum(1)}, max_new_tokens=1, **QUIET)


def test_media_whose_model_is_changed_by_padding():
    model, engine, requests = with_media("git")
    assert_own_answers(model, requests, engine.generate(requests, limits(2, 2, 2), **QUIET))
    with pytest.raises(regraft.RequestError, match=r"padding changes this model's results\. Give a list"):
        engine.generate(media_zoo.batched("git", model, requests), max_new_tokens=1, **QUIET)


def test_inputs_that_would_be_lost_are_refused():
    _, engine, requests = with_media("llava")
    with pytest.raises(regraft.RequestError, match="num_beams among the model's inputs"):
        engine.generate(requests[0] | {"num_beams": 2}, max_new_tokens=1)
    _, engine, requests = with_media("fuyu")
    with pytest.raises(regraft.UnsupportedModelError, match="would not depend on image_patches"):
        engine.embed(requests[0], "mean")


def test_a_speech_models_own_first_tokens_and_long_audio():
    model, (_, engine, requests) = media_zoo.tiny_model("whisper"), with_media.__wrapped__("whisper")
    for each in (model, engine.model):
        each.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=1, pad_token_id=0, lang_to_id={"<|en|>": 7, "<|fr|>": 8}, no_timestamps_token_id=500
        )
    expected = model.generate(**requests[0], max_new_tokens=3, return_dict_in_generate=True).sequences[0].tolist()
    assert engine.generate(requests[0], max_new_tokens=3, temperature=0)[0].token_ids == expected[3:]
    with pytest.raises(regraft.RequestError, match="WhisperTimeStampLogitsProcessor"):
        engine.generate({"input_features": requests[0]["input_features"].repeat(1, 1, 2)}, max_new_tokens=3)


def test_a_prompt_of_one_token_does_not_go_on_from_the_last_requests_state():
    engine = either_mode(model := tiny_model("recurrent_gemma"))
    for prompt in ([5, 9, 11], [7]):
        assert_matches(engine, model, [prompt])
