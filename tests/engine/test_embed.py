"""`embed` against the model's own last hidden states, one unpadded prompt at a time."""

import pytest
import torch
import transformers

import regraft
from tests.conform import TOLERANCE
from tests.engine.harness import assert_idle, either_mode, gap, ids, paged, shared_engine, shared_model
from tests.zoo import VOCAB, _randomise

POOLINGS = {"mean": lambda states: states.mean(0), "first": lambda states: states[0], "last": lambda states: states[-1]}


def encoder(name, **overrides):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    model_class = getattr(transformers, name)
    config = model_class.config_class(vocab_size=VOCAB, max_position_embeddings=66, **sizes | overrides)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = model_class._from_config(config, attn_implementation="eager")
        _randomise(model)
    return model.eval()


@torch.no_grad()
def assert_embeds(engine, model, prompts):
    expected = [model.base_model(torch.tensor([prompt]))[0][0] for prompt in prompts]
    for actual, states in zip(engine.embed(prompts, None, progress=False), expected, strict=True):
        assert gap(actual, states) < TOLERANCE
    for pooling, pool in POOLINGS.items():
        actual = engine.embed(prompts, pooling, progress=False)
        assert actual.dtype == torch.float32
        assert gap(actual, torch.stack([pool(states) for states in expected])) < TOLERANCE
    assert_idle(engine)


@pytest.mark.parametrize(
    ("name", "overrides", "max_length"),
    [
        ("BertModel", {}, 66),
        ("BertForSequenceClassification", {}, 66),
        ("RobertaModel", {}, 64),
        ("XLMRobertaForMaskedLM", {}, 64),
        ("ModernBertModel", {"local_attention": 8, "pad_token_id": 0}, 66),
    ],
)
def test_encoders_are_packed(name, overrides, max_length):
    engine = paged(model := encoder(name, **overrides), max_batch_tokens=24, page_size=4)
    assert engine.max_length == max_length
    assert_embeds(engine, model, [ids(1), ids(9), ids(max_length), ids(9) + ids(3), ids(9), ids(30)])
    with pytest.raises(regraft.RequestError, match="shorten it"):
        engine.embed(ids(max_length + 1), "mean")
    for call in (engine.generate, engine.score):
        with pytest.raises(regraft.UnsupportedModelError, match=r"Use engine\.embed"):
            call(ids(3))


def test_roberta_does_not_count_the_position_of_a_pad_token():
    engine = paged(model := encoder("RobertaModel"))
    assert_embeds(engine, model, [[5, 6, model.config.pad_token_id, 7, 8], ids(4)])


def test_an_encoder_in_a_small_cache():
    engine = paged(model := encoder("BertModel"), cache_tokens=32, page_size=4)
    assert_embeds(engine, model, [ids(length) for length in (20, 32, 3, 17, 16, 1)])


@pytest.mark.never_paged
def test_an_encoder_in_fallback():
    engine = either_mode(model := encoder("MPNetModel"))
    assert engine.report.mode == "fallback"
    assert_embeds(engine, model, [ids(1), ids(30)])


@pytest.mark.parametrize("name", ["BertModel", "DebertaV2Model"])
@torch.no_grad()
def test_token_types_apply_in_either_mode(name):
    engine = either_mode(model := encoder(name, type_vocab_size=2))
    pair = {"input_ids": torch.tensor([ids(5)]), "token_type_ids": torch.tensor([[0, 0, 1, 1, 1]])}
    assert gap(engine.embed(pair, None)[0], model(**pair)[0][0]) < TOLERANCE


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "jamba"])
def test_decoders(model_type):
    assert_embeds(shared_engine(model_type), shared_model(model_type), [ids(1), ids(60), ids(60) + ids(2), ids(7)])


def test_a_decoder_with_no_head():
    assert_embeds(paged(model := shared_model("llama").model, max_batch_tokens=24), model, [ids(60), ids(7)])


def test_normalize():
    engine, prompts = shared_engine("llama"), [ids(3), ids(8)]
    for pooling in ("mean", None):
        plain, unit = (engine.embed(prompts, pooling, normalize=each, progress=False) for each in (False, True))
        assert all(gap(y, x / x.norm(dim=-1, keepdim=True)) < 1e-6 for x, y in zip(plain, unit, strict=True))
    with pytest.raises(regraft.RequestError, match="normalize must be"):
        engine.embed(prompts, "mean", normalize="l2")


def test_shapes_and_bad_poolings():
    engine = shared_engine("llama")
    assert engine.embed(ids(3), "mean").shape == (1, 64)
    assert engine.embed([], "mean").shape == (0, 64)
    assert engine.embed([], None) == []
    with pytest.raises(regraft.RequestError, match="'mean', 'first', 'last' or None, not 'max'"):
        engine.embed(ids(3), "max")
