import itertools
import random
import sys

import pytest

from regraft.sampling.generation import Choice
from regraft.sampling.resolution import ResolvedSampling
from tests.sampling.samples import resolved, started
from tests.text import toy_tokenizers
from tests.text.toy_tokenizers import BOS, EOS

FAMILIES = {name: getattr(toy_tokenizers, name)() for name in ("byte_level", "sentencepiece", "word_piece")}
BYTES, PIECES = FAMILIES["byte_level"], FAMILIES["sentencepiece"]
with_bytes = pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte_level", "sentencepiece"])


def streamed(tokenizer, prompt, tokens, **options):
    """Feeds the tokens until the generation ends. Returns its completion and its pieces, which must join to it."""
    settings = resolved({"eos_token_id": EOS}, tokenizer, **options)
    generation, pieces = started(settings, prompt, tokenizer, room=len(tokens)), []
    for token in tokens:
        generation.accept(Choice(token))
        pieces += filter(None, [generation.take_piece(0)])
        if generation.finish_reason:
            break
    completion = generation.completion(0)
    assert "".join(piece.text for piece in pieces) == completion.text
    assert [token for piece in pieces for token in piece.token_ids] == completion.token_ids
    assert [piece.completion for piece in pieces] == [None] * (len(pieces) - 1) + [completion]
    assert generation.take_piece(0) is None
    return completion, pieces


def continued(tokenizer, prompt, text, **options):
    prompt_ids = tokenizer.encode(prompt)
    return streamed(tokenizer, prompt_ids, tokenizer.encode(prompt + text)[len(prompt_ids) :], **options)


@with_bytes
@pytest.mark.parametrize("prompt", ["the cat", "the 한", "the cat\n", "🙂"])
@pytest.mark.parametrize("text", [" sat on the mat", " 中文, 한국어\r\n🙂👩‍👩‍👧 and 龘"])
def test_text_is_what_the_tokens_add_to_the_prompt(tokenizer, prompt, text):
    completion, pieces = continued(tokenizer, prompt, text)
    assert (completion.text, completion.finish_reason) == (text, "length")
    assert len(pieces) > 3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("skip", [True, False])
def test_random_tokens_give_the_tokenizers_own_text_and_stop_where_it_first_holds_a_stop_string(family, skip):
    tokenizer, rng = FAMILIES[family], random.Random(0)
    prompt = tokenizer.encode("the cat")
    fragments = [
        tokenizer.encode(text, add_special_tokens=False) for text in ("中文🙂한", "the cat.\n\n", "n ' t", "a  ")
    ]

    def text_of(tokens):
        return tokenizer.decode(prompt + tokens, skip)[len(tokenizer.decode(prompt, skip)) :]

    for _ in range(60):
        tokens = []
        while len(tokens) < 50:
            junk = [rng.randrange(len(tokenizer) + 2) for _ in range(rng.randrange(4))]
            tokens += rng.choice([*fragments, junk, junk, [BOS] * 9])[rng.randrange(2) :]
        options = {"ignore_eos": True, "skip_special_tokens": skip}
        text = text_of(tokens)
        assert streamed(tokenizer, prompt, tokens, **options)[0].text == text

        stops = [text[at : at + rng.randint(1, 6)] for at in rng.sample(range(len(text)), min(2, len(text)))]
        stops = [stop for stop in stops if "\ufffd" not in stop and stop not in "<unk><s></s>"]
        completion, _ = streamed(tokenizer, prompt, tokens, stop_strings=stops, **options)
        end = next((end for end in range(len(tokens) + 1) if any(s in text_of(tokens[:end]) for s in stops)), None)
        assert completion.token_ids == tokens[:end]
        text = text_of(tokens[:end])
        assert completion.text == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


@with_bytes
def test_undecodable_bytes_cost_linear_work(tokenizer, monkeypatch):
    decoded, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: decoded.append(len(ids)) or decode(ids, **options))
    tokens = tokenizer.encode("龘", add_special_tokens=False)[-1:] * 2000 + tokenizer.encode(" the cat" * 20)[1:]
    completion, _ = streamed(tokenizer, [BOS], tokens, stop_strings="never")
    assert sum(decoded) < 40 * len(tokens)
    assert completion.text == decode(tokens)
    assert completion.text.count("\ufffd") == 2000


@with_bytes
def test_stop_strings(tokenizer):
    def outcome(prompt, text, stops):
        completion, _ = continued(tokenizer, prompt, text, stop_strings=stops)
        return completion.text, completion.finish_reason

    assert outcome("STOP the", " cat", "STOP") == (" cat", "length")
    assert outcome("the", " cat", "the cat") == (" cat", "length")
    assert outcome("the", " cat STO", "STOP") == (" cat STO", "length")
    assert outcome("the", " cat STOSTOP sat", "STOP") == (" cat STO", "stop")
    assert outcome("the", " cat sat", ["at", "ca"]) == (" ", "stop")
    assert outcome("the", " cat\n", "\n") == (" cat", "stop")


def test_special_tokens():
    cat = PIECES.encode("cat", add_special_tokens=False)

    def outcome(tokens, **options):
        completion, _ = streamed(PIECES, cat, tokens, **options)
        return completion.text, len(completion.token_ids), completion.finish_reason

    assert outcome([*cat, EOS]) == (" cat", 2, "eos")
    assert outcome([*cat, EOS], skip_special_tokens=False) == (" cat</s>", 2, "eos")
    assert outcome([*cat, EOS, *cat], ignore_eos=True) == (" cat cat", 3, "length")
    assert outcome([*cat, BOS, *cat], stop_strings="<s>") == (" cat", 2, "stop")
    assert outcome([*cat, EOS], stop_strings="</s>") == (" cat", 2, "eos")
    assert outcome([*cat, *cat], eos_token_id=[9, *cat]) == (" cat", 1, "eos")


def test_without_a_tokenizer_pieces_carry_tokens():
    completion, pieces = streamed(None, [5], [6, 7, EOS])
    assert [piece.token_ids for piece in pieces] == [[6], [7], [EOS]]
    assert (completion.text, completion.logprobs, completion.top_logprobs) == ("", None, None)


def test_nothing_is_decoded_before_it_is_needed():
    generation = started(resolved(max_new_tokens=3), tokenizer=object())
    for token in (5, 6, 7):
        generation.accept(Choice(token))
    assert generation.finish_reason == "length"


def interrupted(function, opcodes):
    """Calls the function with a KeyboardInterrupt at the given bytecode of regraft's. False if it ended before."""
    countdown = itertools.count(opcodes, -1)

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("regraft") or frame.f_code.co_name == "<genexpr>":
            return None  # Python discards an interrupt that arrives while it closes a generator
        frame.f_trace_opcodes = True
        if event == "opcode" and next(countdown) == 0:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("victim", [0, 3, 4])
def test_an_interrupt_at_any_bytecode_of_accept_loses_nothing(victim):
    tokens = PIECES.encode("the cat the\n.", add_special_tokens=False)
    choices = [Choice(token, -float(at), {token: -float(at)}, -at / 2) for at, token in enumerate(tokens)]
    seen = {}
    observed = {"observer": lambda generation, token, *_: seen.update({len(generation.token_ids): token})}
    settings = ResolvedSampling(stop_strings=("\n.",), logprobs=True, top_logprobs=1, **observed)
    for opcodes in itertools.count():
        seen.clear()
        generation, text, was_hit = started(settings, [BOS], PIECES), "", None
        while generation.finish_reason is None:
            choice = choices[len(generation.token_ids)]._replace(observed=(None, None))
            if len(generation.token_ids) == victim and was_hit is None:
                was_hit = interrupted(lambda: generation.accept(choice), opcodes)  # noqa: B023
                generation.recover()
            else:
                generation.accept(choice)
            text += getattr(generation.take_piece(0), "text", "")
        completion = generation.completion(0)
        assert (text, completion.text, completion.finish_reason) == ("the cat the", "the cat the", "stop")
        assert completion.token_ids == list(seen.values()) == tokens
        assert completion.logprobs == [choice.logprob for choice in choices]
        assert completion.top_logprobs == [choice.top_logprobs for choice in choices]
        assert completion.sampled_logprobs == [choice.sampled_logprob for choice in choices]
        if not was_hit:
            break
    assert opcodes > 100
