"""The public methods, from arguments to results."""

import pytest
import torch
import transformers

import regraft
from regraft import RequestError, Sampling
from regraft.runtime.sizing import LOGIT_ROWS
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import (
    GREEDY,
    all_logprobs,
    assert_idle,
    assert_matches,
    gap,
    ids,
    paged,
    scores_of,
    shared_engine,
    shared_model,
)
from tests.text import toy_tokenizers
from tests.zoo import VOCAB, tiny_model

TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = toy_tokenizers.byte_level()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def engine(tokenizer):
    return paged(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer, page_size=4)


def saying(tokens):
    """The options under which a model's output is these tokens."""
    left = iter(tokens)
    return {
        "max_new_tokens": len(tokens),
        "logits_processor": lambda given, scores: scores.index_fill(1, torch.tensor([next(left)]), torch.inf),
    }


def test_bad_prompts_are_all_named_before_any_work():
    engine = paged(model := tiny_model("gpt2", n_positions=1024))
    with pytest.raises(RequestError, match=r"(?s)Prompt 1: it is empty.*Prompt 3.*max_length is 1024") as caught:
        engine.generate([ids(5), [], ids(1023), ids(1025), ids(5), [3, -1], [VOCAB], ids(1024)])
    assert (caught.value.indices, engine.stats.steps) == ([1, 3, 5, 6, 7], 0)
    last = engine.generate(ids(1023), max_new_tokens=5, **GREEDY)
    assert (len(last.token_ids), last.finish_reason) == (1, "length")
    assert deviation(model, ids(1023), last) < TOLERANCE


def test_a_bad_sampling_is_named_for_every_prompt_that_has_it(engine):
    bad = Sampling(num_return_sequences=2)
    with pytest.raises(RequestError, match="do_sample=True") as caught:
        engine.generate([[5]] * 4, [Sampling(), bad, bad, Sampling()])
    assert caught.value.indices == [1, 2]


def test_a_column_with_a_missing_value_and_an_empty_list(engine):
    column = {10: "the cat", 11: float("nan"), 12: "the dog"}.values()  # iterates as a pandas Series does
    with pytest.raises(RequestError, match="nan") as caught:
        engine.generate(column)
    assert caught.value.indices == [1]
    assert engine.generate([]) == engine.score([]) == list(engine.as_completed([])) == []


def test_penalties_mixed_in_one_batch_give_the_ids_of_generate():
    model, prompt = tiny_model("gpt2"), [77] * 6
    first = model.generate(torch.tensor([prompt]), max_new_tokens=1)[0, -1].item()
    options = [{}, {"repetition_penalty": 1.3}, {"no_repeat_ngram_size": 2}, {"eos_token_id": first}]
    options += [{"min_new_tokens": 5, "eos_token_id": first}]
    completions = paged(model).generate([prompt] * 5, [Sampling(**each) for each in options], max_new_tokens=40)
    expected = [model.generate(torch.tensor([prompt]), max_new_tokens=40, **each)[0, 6:].tolist() for each in options]
    assert [completion.token_ids for completion in completions] == expected
    assert len(set(map(tuple, expected))) == 5


def test_the_checkpoints_settings_fill_what_the_caller_leaves_unset():
    engine = paged(model := tiny_model("llama"))
    model.generation_config = transformers.GenerationConfig(eos_token_id=[500, 501], max_new_tokens=5)
    model.generation_config.top_k = 2
    for end in (500, 501):
        completion = engine.generate([5], **saying([9, end, 9]))
        assert (completion.token_ids, completion.finish_reason) == ([9, end], "eos")
    greedy = engine.generate([5], max_new_tokens=20).token_ids
    assert (len(engine.generate([5]).token_ids), len(greedy)) == (5, 20)
    sampled = engine.generate([5], max_new_tokens=20, temperature=5, seed=0, top_logprobs=2, ignore_eos=True)
    assert sampled.token_ids != greedy
    assert all(token in top for token, top in zip(sampled.token_ids, sampled.top_logprobs, strict=True))


def test_one_seed_over_copies_of_a_prompt(engine):
    def draw(**seed):
        completions = engine.generate([[5]] * 8, max_new_tokens=8, temperature=2, progress=False, **seed)
        return [tuple(completion.token_ids) for completion in completions]

    assert len(set(draw(seed=1))) == 8
    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    assert draw() != draw()


def test_there_is_one_bos(engine, tokenizer):
    plain, messages = tokenizer.encode("the cat\n", add_special_tokens=False), [{"role": "user", "content": "the cat"}]
    reply = engine.chat(messages, max_new_tokens=3)
    assert reply.prompt_token_ids == [toy_tokenizers.BOS, *plain]
    assert reply.message == {"role": "assistant", "content": reply.text}
    assert list(engine.stream(messages, max_new_tokens=3))[-1].completion.message == reply.message
    assert engine.generate("the cat\n", max_new_tokens=3).token_ids == reply.token_ids
    assert engine.generate(plain, max_new_tokens=1).prompt_token_ids == plain
    assert engine.generate("the cat\n", max_new_tokens=1, add_special_tokens=False).prompt_token_ids == plain


@pytest.mark.parametrize(
    ("said", "text", "reason"),
    [
        (" the cat STO", " the cat STO", "length"),
        (" the STOP cat", " the ", "stop"),
        ("P 中文 한국어 🙂", "P 中文 한국어 🙂", "length"),
    ],
)
def test_pieces_join_to_the_text(engine, tokenizer, said, text, reason):
    tokens, prompt = tokenizer.encode(said, add_special_tokens=False), "STOP and STO"
    whole = engine.generate(prompt, stop_strings="STOP", **saying(tokens))
    pieces = list(engine.stream(prompt, stop_strings="STOP", **saying(tokens)))
    assert ("".join(piece.text for piece in pieces), whole.text, whole.finish_reason) == (text, text, reason)
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [piece.completion is not None for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_a_stream_is_refused_when_it_is_made(engine):
    for prompt, options, advice in [
        ("", {}, "at least one token"),
        (["a", "b"], {}, "as_completed"),
        ("a", {"num_return_sequences": 2, "temperature": 1}, "as_completed"),
        ("a", {"tools": [len]}, "list of messages"),
    ]:
        for method in (engine.stream, engine.astream):
            with pytest.raises(RequestError, match=advice):
                method(prompt, **options)


def test_as_completed_gives_the_shortest_first(engine):
    samplings = [Sampling(max_new_tokens=length) for length in (9, 2, 5)]
    completions = engine.as_completed([[5], [6], [7]], samplings)
    assert [(completion.index, len(completion.token_ids)) for completion in completions] == [(1, 2), (2, 5), (0, 9)]


def test_prompts_as_embeddings_share_a_call_with_ids():
    engine, model, prompts = shared_engine("jamba"), shared_model("jamba"), [ids(30), ids(5), ids(30, 1), ids(1)]
    embedded = [model.get_input_embeddings()(torch.tensor(prompt)) for prompt in prompts]
    given = [embedded[0], prompts[1], embedded[2].double(), embedded[3]]
    for prompt, completion in zip(prompts, engine.generate(given, max_new_tokens=5, **GREEDY), strict=True):
        assert deviation(model, prompt, completion) < TOLERANCE
    for sample in engine.generate(given[0], max_new_tokens=5, temperature=1, num_return_sequences=2, logprobs=True):
        assert deviation(model, prompts[0], sample, greedy=False) < TOLERANCE
    assert gap(engine.score(given[0], ids(4)).logprobs, engine.score(prompts[0], ids(4)).logprobs) < TOLERANCE
    assert gap(engine.embed(given, "mean"), engine.embed(prompts, "mean")) < TOLERANCE
    with pytest.raises(RequestError, match="give text or token ids"):
        engine.score(given[0])


@pytest.mark.parametrize("model_type", ["llama", "jamba"])
def test_scores_of_continuations(model_type):
    engine, model, prompt = shared_engine(model_type), shared_model(model_type), ids(50, seed=9)
    ends = [engine.generate(prompt, max_new_tokens=4).token_ids, ids(1), ids(40), []]
    before = engine.stats
    scores = engine.score(prompt, ends, progress=False)
    assert [(score.token_ids, score.is_greedy) for score in scores] == list(
        zip(ends, [True, False, False, True], strict=True)
    )
    for score, end in zip(scores[:3], ends, strict=False):
        assert gap(score.logprobs, scores_of(model, prompt + end)[49:]) < TOLERANCE
    assert engine.stats.cached_tokens - before.cached_tokens == 3 * 48
    assert engine.stats.prompt_tokens - before.prompt_tokens == 4 * 50 + 45
    assert engine.score([prompt, [5]], ends[2], progress=False)[0] == scores[2]
    assert engine.score([5]).logprobs == engine.score(prompt, []).logprobs == []


def test_a_continuation_is_tokenized_as_it_stands_after_its_prompt():
    tokenizer = toy_tokenizers.sentencepiece()
    engine = paged(shared_model("llama"), tokenizer)
    assert tokenizer.convert_ids_to_tokens(engine.score("the", " cat").token_ids) == ["▁cat"]
    assert tokenizer.convert_ids_to_tokens(engine.score("the cat", "s").token_ids) == ["s"]
    assert engine.score("the cat").logprobs[1:] == pytest.approx(engine.score("the", " cat").logprobs, abs=1e-4)


def test_bad_scoring(engine):
    with pytest.raises(RequestError, match="2 prompts but 3 continuations"):
        engine.score([[5], [6]], [[5], [6], [7]])
    with pytest.raises(RequestError, match=r"(?s)in its continuation, token id -4.*shorten it") as caught:
        engine.score([[5], [6], [7] * 500], [[5], [-4], [7] * 13])
    assert caught.value.indices == [1, 2]


def test_a_token_that_the_head_lacks_has_no_score():
    model = tiny_model("llama")
    model.set_input_embeddings(torch.nn.Embedding(VOCAB + 8, 64))
    engine = paged(model)
    assert len(engine.score([VOCAB, 5]).logprobs) == 1
    with pytest.raises(RequestError, match="has no score"):
        engine.score([5, VOCAB])


def test_scoring_never_holds_all_logits():
    engine, rows = paged(model := tiny_model("llama")), []
    expected = scores_of(model, ids(500))
    with model.lm_head.register_forward_hook(lambda module, args, out: rows.append(out.shape[1])):
        assert gap(engine.score(ids(500)).logprobs, expected) < TOLERANCE
    assert (max(rows), sum(rows)) == (LOGIT_ROWS, 499)


def test_top_logprobs():
    top = shared_engine("llama").generate(ids(5), max_new_tokens=1, top_logprobs=3).top_logprobs[0]
    expected = all_logprobs(shared_model("llama"), ids(5))[-1].topk(3)
    assert list(top) == expected.indices.tolist()
    assert gap(list(top.values()), expected.values) < TOLERANCE


def test_a_processor_that_raises_ends_the_call_and_keeps_what_was_finished():
    def fail_late(given, scores):
        return scores if given.shape[1] < 5 else {}["late"]

    engine = shared_engine("jamba")
    samplings = [Sampling(max_new_tokens=50), Sampling(max_new_tokens=2), Sampling(logits_processor=fail_late)]
    with pytest.raises(KeyError, match="late"):
        engine.generate([[5], [6], [7]], samplings, progress=False)
    assert [completion.index for completion in engine.partial_results] == [1]
    assert_idle(engine)
    assert_matches(engine, shared_model("jamba"))


def test_progress_is_shown_for_several_prompts(engine, capsys):
    engine.generate([5], max_new_tokens=2)
    assert capsys.readouterr() == ("", "")
    engine.generate([[5], [6]], max_new_tokens=2)
    assert "tokens/s" in capsys.readouterr().err


def test_names_stay_text_in_html():
    model = tiny_model("llama")
    model.name_or_path = "<script>name"
    model.lm_head.__class__ = type("<img>", (torch.nn.Linear,), {})
    engine = paged(model)
    assert all(part in engine._repr_html_() for part in ("&lt;script&gt;name", "&lt;img&gt;"))
    pages = engine._repr_html_() + engine.report._repr_html_()
    engine.close()
    pages += engine._repr_html_()
    assert "<script" not in pages
    assert "<img" not in pages


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"pagesize": 4}, TypeError, "Did you mean page_size"),
        ({"colour": 4}, TypeError, "The options are backend"),
        ({"dtype": "float16"}, TypeError, "option of regraft.load"),
        ({"page_size": 0}, ValueError, "at least 1"),
        ({"max_requests": 2.5}, ValueError, "whole number"),
        ({"max_length": True}, ValueError, "whole number"),
        ({"strict": "yes"}, ValueError, "True or False"),
        ({"backend": "cuda"}, ValueError, "one of 'auto'"),
        ({"cache_tokens": 10**13}, ValueError, "lower it"),
        ({"page_size": 10**10}, ValueError, "lower it"),
        ({"max_requests": 10**12}, ValueError, "lower it"),
        ({"max_batch_tokens": 10**12}, ValueError, "lower it"),
        ({"max_length": 10**13}, ValueError, "lower it"),
        ({"cache_tokens": 32, "max_length": 33}, ValueError, "raise cache_tokens"),
    ],
    ids=str,
)
def test_bad_options(options, error, advice):
    with pytest.raises(error, match=advice):
        regraft.wrap(shared_model("llama"), **options)


def test_the_largest_limits():
    engine = paged(model := shared_model("llama"), max_batch_tokens=1 << 20, page_size=1 << 12, max_requests=1 << 10)
    assert engine.report.replayed == shared_engine("llama").report.replayed
    assert_matches(engine, model)


def test_what_is_not_a_model_or_a_device():
    with pytest.raises(TypeError, match="use load"):
        regraft.wrap("some/name")
    with pytest.raises(TypeError, match="use wrap"):
        regraft.load(shared_model("llama"))
    with pytest.raises(TypeError, match="AutoTokenizer"):
        regraft.wrap(shared_model("llama"), "some/name")
    for device in ("abacus", "cuda:99"):
        with pytest.raises(ValueError, match="'auto'"):
            regraft.load("some/name", device=device)
