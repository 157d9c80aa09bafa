"""A patched `generate` against the stock one, on the same arguments."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.models.llama.modeling_llama import LlamaMLP

import regraft
from regraft.runtime.executor import StepKind
from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_model

TOKENIZER = byte_level()
TOKENIZER.padding_side = "left"
TEXTS = ["the cat sat on the mat, and the dog didn't.", "Stop!", "中文 the dog"]
BATCH = dict(TOKENIZER(TEXTS, padding=True, return_tensors="pt"))
SINGLE = dict(TOKENIZER(TEXTS[:1], return_tensors="pt"))
WIDTH = BATCH["input_ids"].shape[1]
PAD = TOKENIZER.pad_token_id


class Pair:
    def __init__(self, model_type, fields=None, **options):
        self.stock = tiny_model(model_type, vocab_size=len(TOKENIZER), **fields or {})
        self.stock.generation_config = GenerationConfig(max_new_tokens=10, pad_token_id=PAD)
        self.patched = copy.deepcopy(self.stock)
        self.engine = regraft.patch(self.patched, **options)
        self.greedy = self.stock.generate(**BATCH)[:, WIDTH:].tolist()

    def run(self, *args, served=True, **options):
        before = self.engine.stats.generated_tokens
        result = self.patched.generate(*args, **options)
        assert (self.engine.stats.generated_tokens > before) == served
        assert self.engine.stats.pages_in_use == 0
        return result

    def same(self, *args, served=True, **options):
        actual, expected = self.run(*args, served=served, **options), self.stock.generate(*args, **options)
        assert type(actual) is type(expected)
        torch.testing.assert_close(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))
        return actual, expected


@pytest.fixture(scope="module")
def pair():
    return Pair("llama")


class Recorder:
    """A streamer, and a criterion that holds state for the whole batch."""

    def __init__(self, lengths=()):
        self.lengths, self.seen = torch.tensor(lengths), []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")

    def __call__(self, input_ids, scores):
        self.seen.append((input_ids.tolist(), scores and len(scores)))
        return self.lengths == input_ids.shape[1] - WIDTH


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": None},
        {"max_new_tokens": None, "max_length": WIDTH + 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(150)), "min_new_tokens": 4},
        {"eos_token_id": -1},
        {"forced_eos_token_id": 7, "suppress_tokens": list(range(100, 200)), "renormalize_logits": True},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(50 * row, 50 * row + len(ids)))},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "repetition_penalty": 1.5},
        {"generation_config": GenerationConfig(max_new_tokens=3)},
        {"use_cache": False, "output_hidden_states": False, "token_type_ids": None},
        {"cache_implementation": "static"},
        {"max_time": 0.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_padded_batch(pair, options):
    pair.same(**BATCH, **options)


@pytest.mark.parametrize("model_type", ["gpt2", "jamba"])
def test_other_architectures(model_type):
    pair = Pair(model_type)
    pair.same(**BATCH, eos_token_id=pair.greedy[1][3])


def test_ways_to_give_the_input(pair):
    pair.same(SINGLE["input_ids"])
    pair.same(SINGLE["input_ids"].int(), GenerationConfig(max_new_tokens=2))
    pair.same(BATCH["input_ids"])  # the mask is inferred from the pad token
    pair.same(bos_token_id=1)
    embeddings = pair.stock.get_input_embeddings()(BATCH["input_ids"])
    assert pair.same(inputs_embeds=embeddings, attention_mask=BATCH["attention_mask"])[0].shape == (3, 10)
    pair.same(inputs_embeds=embeddings.flip(2), **BATCH, repetition_penalty=1.5)


def test_scores_and_logits(pair):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    actual, expected = pair.same(**BATCH, **options, do_sample=True, top_k=1, temperature=0.5)
    torch.testing.assert_close((actual.scores, actual.logits), (expected.scores, expected.logits), atol=1e-3, rtol=0)
    assert list(pair.same(**BATCH, return_dict_in_generate=True)[0]) == ["sequences", "cache"]

    embeddings = pair.stock.get_input_embeddings()(BATCH["input_ids"]).detach()
    for inputs in (BATCH, {"inputs_embeds": embeddings, "attention_mask": BATCH["attention_mask"]}):
        actual, expected = pair.same(**inputs, **options, eos_token_id=pair.greedy[1][3], repetition_penalty=1.001)
        assert actual.sequences[1, -1] == PAD != actual.sequences[0, -1]
        torch.testing.assert_close(
            (actual.scores, actual.logits), (expected.scores, expected.logits), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("model_type", ["llama", "jamba"])
def test_the_returned_cache_can_be_passed_on(model_type):
    pair = Pair(model_type)
    outputs = pair.same(**BATCH, return_dict_in_generate=True, eos_token_id=pair.greedy[1][3])
    mask = torch.cat([BATCH["attention_mask"], torch.ones_like(outputs[0].sequences[:, WIDTH:])], 1)
    actual, expected = (
        model(output.sequences[:, -1:], attention_mask=mask, cache=output.cache).logits
        for model, output in zip((pair.patched, pair.stock), outputs, strict=True)
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert type(outputs[0].cache) is type(outputs[1].cache)
    unused = pair.run(**BATCH, return_dict_in_generate=True).cache
    assert copy.deepcopy(unused).get_seq_length() == WIDTH + 9
    late = pair.run(**BATCH, return_dict_in_generate=True).cache
    pair.patched.lm_head.weight.data.neg_()
    with pytest.raises(RuntimeError, match="has changed since"):
        len(late)


def assert_same_hidden_states(actual, expected, kept):
    """Left padding, where transformers has whatever its attention makes of no keys, gets zeros."""
    assert len(actual.hidden_states) == len(expected.hidden_states)
    torch.testing.assert_close(actual.hidden_states[1:], expected.hidden_states[1:], rtol=0, atol=2e-4)
    prompts = tuple(layer * kept[..., None] for layer in expected.hidden_states[0])
    torch.testing.assert_close(actual.hidden_states[0], prompts, rtol=0, atol=2e-4)


def test_hidden_states(pair):
    options = {"return_dict_in_generate": True, "output_hidden_states": True, "eos_token_id": pair.greedy[0][2]}
    for _ in range(2):  # the prefix cache has no hidden states
        assert_same_hidden_states(*pair.same(**BATCH, **options), BATCH["attention_mask"])
    executor = pair.engine._loop.stepper.executor
    assert executor._replay(StepKind(head=True, hidden_states=True))
    embeddings = pair.stock.get_input_embeddings()(SINGLE["input_ids"])
    assert_same_hidden_states(*pair.same(inputs_embeds=embeddings, **options), SINGLE["attention_mask"])


def test_hidden_states_of_samples_that_share_a_prompt_in_chunks():
    pair = Pair("jamba", max_batch_tokens=5)
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    results = pair.same(**BATCH, **options, return_dict_in_generate=True, output_hidden_states=True, max_new_tokens=3)
    assert_same_hidden_states(*results, BATCH["attention_mask"].repeat_interleave(2, 0))


def test_a_processor_may_call_generate(pair):
    def look_ahead(input_ids, scores):
        return scores.scatter(1, pair.patched.generate(input_ids, max_new_tokens=1)[:, -1:], -1e9)

    assert pair.run(**SINGLE, logits_processor=[look_ahead])[0, -10] != pair.greedy[0][0]


def test_a_patched_assistant(pair):
    main = tiny_model("llama", seed=1, vocab_size=len(TOKENIZER))
    expected = main.generate(**SINGLE, max_new_tokens=8)
    assert torch.equal(main.generate(**SINGLE, max_new_tokens=8, assistant_model=pair.patched), expected)


def test_a_hook_that_indexes_rows_or_positions(pair):
    def steer_the_last_position(module, args, out):
        return torch.cat([out[:, :-1], out[:, -1:] + 3], 1) if isinstance(module, LlamaMLP) else None

    stock, patched = (model.model.layers[0].mlp for model in (pair.stock, pair.patched))
    with stock.register_forward_hook(steer_the_last_position), patched.register_forward_hook(steer_the_last_position):
        assert pair.same(**BATCH, served=False)[0][:, WIDTH:].tolist() != pair.greedy
    with torch.nn.modules.module.register_module_forward_hook(steer_the_last_position):
        pair.same(**BATCH, served=False)
    pair.same(**BATCH)


def test_a_wrapper_that_indexes_rows():
    pair = Pair("llama")
    for model in (pair.stock, pair.patched):
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x, forward=mlp.forward: forward(x) + 3 * (torch.arange(len(x)) == 2)[:, None, None]
    pair.same(**BATCH, served=False)


@pytest.mark.parametrize(("model_type", "fields"), [("roberta", {"is_decoder": True}), ("moshi", {})])
def test_a_model_whose_generate_differs_from_its_forward_pass(model_type, fields):
    pair = Pair(model_type, fields)
    assert pair.engine.report.mode == "paged"
    pair.same(**BATCH, served=False)


def test_rotary_frequencies_that_follow_the_longest_row():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    pair = Pair("llama", {"max_position_embeddings": WIDTH + 4, "rope_parameters": rope})
    pair.same(**BATCH, max_new_tokens=3)
    pair.same(**BATCH, max_new_tokens=20, served=False)


@pytest.mark.parametrize("eos", [None, 0])
@pytest.mark.parametrize("scores", [False, True])
def test_streamers_and_criteria_see_the_same(pair, eos, scores):
    def seen(generate):
        recorder = Recorder([2, 7, 5])
        options = {"streamer": recorder, "stopping_criteria": StoppingCriteriaList([recorder]), "eos_token_id": eos}
        generate(**BATCH, **options, return_dict_in_generate=True, output_scores=scores)
        return recorder.seen

    assert seen(pair.run) == seen(pair.stock.generate)


def test_a_stopped_row_costs_nothing_more(pair):
    before, unused = pair.engine.stats.generated_tokens, min(set(range(len(TOKENIZER))).difference(*pair.greedy))
    pair.run(**BATCH, stopping_criteria=[Recorder([2, 7, 5])], eos_token_id=unused, max_new_tokens=50)
    assert pair.engine.stats.generated_tokens - before == 2 + 7 + 5


@pytest.mark.parametrize("max_requests", [None, 2])
def test_stop_strings(max_requests):
    pair = Pair("llama", max_requests=max_requests)
    letters = [token for token in range(3, 285) if TOKENIZER.decode(token) in "abcdefghij"]
    options = {"prefix_allowed_tokens_fn": lambda *_: letters, "eos_token_id": 0, "max_new_tokens": 30}
    stop = TOKENIZER.decode(pair.stock.generate(**BATCH, **options)[0, WIDTH + 2 : WIDTH + 4])
    actual, _ = pair.same(**BATCH, **options, stop_strings=stop, tokenizer=TOKENIZER)
    assert (actual[0, WIDTH + 4 :] == PAD).all()
    assert pair.engine.stats.generated_tokens == (actual[:, WIDTH:] != PAD).sum()


def test_with_speculation():
    pair = Pair("llama", speculation="ngram")
    streamers = Recorder(), Recorder()
    options = BATCH | {"prefix_allowed_tokens_fn": lambda *_: [5, 6], "max_new_tokens": 30}
    actual = pair.run(**options, streamer=streamers[0], return_dict_in_generate=True, output_logits=True)
    expected = pair.stock.generate(**options, streamer=streamers[1], return_dict_in_generate=True, output_logits=True)
    assert streamers[0].seen == streamers[1].seen
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0)


def test_a_text_streamer_on_another_thread(pair):
    streamer = transformers.TextIteratorStreamer(TOKENIZER, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        streamed = pool.submit(pair.patched.generate, **SINGLE, streamer=streamer)
        others = [pool.submit(pair.patched.generate, **BATCH) for _ in range(3)]
        assert "".join(streamer) == TOKENIZER.decode(streamed.result()[0, WIDTH:])
    assert [each.result()[:, WIDTH:].tolist() for each in others] == [pair.greedy] * 3


def test_set_seed_repeats_samples_and_greedy_draws_nothing(pair):
    def sample():
        return pair.run(**BATCH, do_sample=True, num_return_sequences=3).tolist()

    transformers.set_seed(0)
    first, second = sample(), sample()
    transformers.set_seed(0)
    pair.run(**BATCH)
    assert sample() == first != second
    assert len(set(map(tuple, first))) == 9
    assert [row[:WIDTH] for row in first] == BATCH["input_ids"].repeat_interleave(3, 0).tolist()


def test_sampling_has_transformers_default_top_k(pair):
    torch.manual_seed(0)
    tokens = pair.run(**SINGLE, do_sample=True, temperature=100.0, max_new_tokens=1, num_return_sequences=600)[:, -1]
    assert set(tokens.tolist()) == set(pair.stock(**SINGLE).logits[0, -1].topk(50).indices.tolist())


def by_row(input_ids, scores):
    return scores.roll(1, 0) + input_ids.shape[1] * torch.arange(scores.shape[1]).sin()


def test_a_users_processor_is_served_on_one_row(pair):
    pair.same(**SINGLE, logits_processor=LogitsProcessorList([by_row]))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("argument", ["logits_processor", "stopping_criteria"])
def test_an_error_in_a_users_code_leaves_nothing_in_use(pair, error, argument):
    def fail(input_ids, scores):
        raise error

    with pytest.raises(error):
        pair.patched.generate(**SINGLE, **{argument: [fail]})
    pair.same(**BATCH)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (BATCH | {"num_beams": 2, "max_time": 60.0}, "stopping criterion MaxTimeCriteria"),
        (SINGLE | {"guidance_scale": 1.5}, "Guidance"),
        (SINGLE | {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        (BATCH | {"logits_processor": [by_row]}, "by_row may need the whole batch"),
        (BATCH | {"encoder_repetition_penalty": 1.5}, "EncoderRepetitionPenalty"),
        (BATCH | {"return_dict_in_generate": True, "output_hidden_states": [1]}, "hidden states of chosen layers"),
        ({name: value.flip(1) for name, value in BATCH.items()}, "padding_side"),
        (SINGLE | {"position_ids": 3 * torch.arange(WIDTH)[None]}, "position_ids"),
        (SINGLE | {"max_new_tokens": 10**6, "max_time": 0.0}, "lower max_new_tokens"),
        (SINGLE | {"custom_generate": lambda model, ids, **_: ids + 1}, "another decoding loop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_served_goes_to_transformers_with_one_line(pair, caplog, options, reason):
    with caplog.at_level(logging.WARNING, "regraft"):
        pair.same(**options, served=False)
        pair.run(**options, served=False)
    (line,) = [record.getMessage() for record in caplog.records if record.name == "regraft"]
    assert reason in line


def test_a_callers_cache_is_filled(pair):
    cache = transformers.DynamicCache()
    pair.run(**SINGLE, cache=cache, served=False)
    assert cache.get_seq_length() == WIDTH + 9


def test_a_streamer_gets_the_prompt_once_from_a_call_that_is_not_served(pair):
    streamers = Recorder(), Recorder()
    pair.run(**BATCH, logits_processor=[by_row], streamer=streamers[0], served=False)
    pair.stock.generate(**BATCH, logits_processor=[by_row], streamer=streamers[1])
    assert streamers[0].seen == streamers[1].seen


def test_bad_arguments_get_transformers_errors(pair):
    with pytest.raises(ValueError, match="temprature"):
        pair.patched.generate(**SINGLE, temprature=1.0)
    with pytest.raises(IndexError):
        pair.patched.generate(torch.tensor([[10_000]]))


def compare_pipelines(model, tokenizer, texts, **options):
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    expected = pipeline(texts, do_sample=False, batch_size=len(texts), **options)
    with regraft.patch(model) as engine:
        for batch_size in (1, len(texts)):
            before = engine.stats.generated_tokens
            assert pipeline(texts, do_sample=False, batch_size=batch_size, **options) == expected
            assert engine.stats.generated_tokens > before


def test_a_pipeline(pair):
    compare_pipelines(copy.deepcopy(pair.stock), TOKENIZER, TEXTS, max_new_tokens=8)


@pytest.mark.checkpoint
def test_a_pipeline_on_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    questions = ["Hi!", "What is the capital of France?", "Explain in a few words why gardeners graft apple trees."]
    compare_pipelines(model, tokenizer, [[{"role": "user", "content": each}] for each in questions], max_new_tokens=16)
