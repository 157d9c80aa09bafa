"""Models that cannot be paged get the same interface on their own forward pass and cache."""

import warnings

import pytest
import torch
import transformers

import regraft
from tests.adapter.test_checkpoint import edit_config
from tests.adapter.test_loading import CUSTOM_CODE
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, assert_matches, assert_scores_match, either_mode, gap, ids, shared_model
from tests.text import toy_tokenizers
from tests.zoo import VOCAB, _randomise, tiny_model


def with_invented_keyword():
    model = tiny_model("llama")

    class Inventive(type(model.model.layers[1])):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs, moon_phase=0.5)

    model.model.layers[1].__class__ = Inventive
    return model


def encoder_decoder(name):
    if name == "T5":
        sizes = {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    else:
        each = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
        sizes = {f"{side}_{field}": size for side in ("encoder", "decoder") for field, size in each.items()}
        sizes |= {"max_position_embeddings": 32, "forced_eos_token_id": None}
    model_class = getattr(transformers, f"{name}ForConditionalGeneration")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(vocab_size=VOCAB, d_model=32, **sizes))
        _randomise(model)
    return model.eval()


def test_one_warning_gives_the_reason():
    model = with_invented_keyword()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = regraft.wrap(model)
        assert_matches(engine, model)
        engine.refresh()
        assert_scores_match(engine, model, ids(20))
    assert [("moon_phase" in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    assert (engine.report.mode, engine.report.batch_invariant) == ("fallback", False)
    assert "layers.1.self_attn passes `moon_phase`" in engine.report.reason


def test_strict_raises_instead():
    with pytest.raises(regraft.UnsupportedModelError, match=r"moon_phase.*Without strict=True"):
        regraft.wrap(with_invented_keyword(), strict=True)


@pytest.mark.never_paged
def test_the_whole_interface():
    engine, prompt = either_mode(model := shared_model("bloom")), ids(9)
    assert engine.report.mode == "fallback"
    expected = engine.generate(prompt, max_new_tokens=5, **GREEDY)
    assert [piece.token_ids for piece in engine.stream(prompt, max_new_tokens=5)] == [[t] for t in expected.token_ids]
    assert gap(engine.score(prompt, expected.token_ids).logprobs, expected.logprobs) < TOLERANCE
    embeddings = model.get_input_embeddings()(torch.tensor(prompt))
    assert gap(engine.generate(embeddings, max_new_tokens=5, **GREEDY).logprobs, expected.logprobs) < TOLERANCE
    samples = engine.generate(prompt, max_new_tokens=5, num_return_sequences=3, temperature=2, seed=0, logprobs=True)
    assert len({tuple(sample.token_ids) for sample in samples}) == 3
    assert max(deviation(model, prompt, sample, greedy=False) for sample in samples) < TOLERANCE


@pytest.mark.never_paged
@pytest.mark.parametrize("model_type", ["rwkv", "recurrent_gemma"])
def test_a_past_that_is_not_returned_as_a_cache_is_still_used(model_type):
    engine, rows = either_mode(model := tiny_model(model_type)), []
    with model.get_input_embeddings().register_forward_hook(lambda module, args, out: rows.append(out.shape[1])):
        completion = engine.generate(ids(9), max_new_tokens=3, **GREEDY)
    assert rows == [9, 1, 1]
    assert deviation(model, ids(9), completion) < TOLERANCE


@pytest.mark.never_paged
def test_an_error_goes_to_the_caller_whose_request_caused_it():
    def refuse_long_inputs(module, args):
        if args[0].shape[1] == 7:
            raise KeyError("seven")

    engine = either_mode(model := tiny_model("bloom"))
    model.transformer.ln_f.register_forward_pre_hook(refuse_long_inputs)
    faulty = engine.as_completed([ids(2), ids(7)], max_new_tokens=2)
    assert next(faulty).index == 0
    assert_matches(engine, model)  # this call runs the other's step first
    with pytest.raises(KeyError, match="seven"):
        next(faulty)


@pytest.mark.parametrize("fields", [{}, {"num_hidden_layers": 1}], ids=["cannot be given one", "ignores it"])
def test_custom_code_with_no_cache_and_no_pad_id(fields, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cacheless.py").write_text(CUSTOM_CODE)
    import cacheless

    model = cacheless.OwnForCausalLM(cacheless.OwnConfig()).eval()
    _randomise(model)
    model.save_pretrained(tmp_path)
    classes = {"AutoConfig": "cacheless.OwnConfig", "AutoModelForCausalLM": "cacheless.OwnForCausalLM"}
    edit_config(tmp_path, auto_map=classes, **fields)
    with pytest.raises(regraft.UnsupportedModelError, match="trust_remote_code=True"):
        regraft.load(tmp_path)
    with pytest.warns(UserWarning, match="in fallback mode"):
        engine = regraft.load(tmp_path, trust_remote_code=True)
    assert_matches(engine, model, [[5], [9, 8, 7, 60, 2]])
    assert_scores_match(engine, model, [9, 8, 7, 60, 2])


@pytest.mark.parametrize("name", ["T5", "Bart"])
def test_encoder_decoders(name):
    engine, prompts = either_mode(model := encoder_decoder(name)), [ids(3), ids(30)]
    assert engine.report.mode == "paged"
    model.generation_config.update(max_length=8, no_repeat_ngram_size=1)  # it counts the output only
    for prompt, completion in zip(prompts, engine.generate(prompts, **GREEDY), strict=True):
        given = torch.tensor([prompt])
        assert completion.token_ids == model.generate(given)[0, 1:].tolist()
        with torch.no_grad():
            outputs = model(given, labels=torch.tensor([completion.token_ids]))
        expected = outputs.logits[0].log_softmax(-1)[range(len(completion.token_ids)), completion.token_ids]
        assert gap(completion.logprobs, expected) < TOLERANCE
        assert gap(engine.score(prompt, completion.token_ids).logprobs, expected) < TOLERANCE
        assert gap(engine.embed(prompt, "mean"), outputs.encoder_last_hidden_state.mean(1)) < TOLERANCE
    with pytest.raises(regraft.RequestError, match="Give continuations"):
        engine.score(prompts)


def test_an_encoder_decoders_text_stands_alone_and_its_output_has_a_limit():
    tokenizer = toy_tokenizers.sentencepiece()
    engine, word = either_mode(encoder_decoder("Bart"), tokenizer), tokenizer.convert_tokens_to_ids("▁cat")
    forcing = lambda given, scores: scores.index_fill(1, torch.tensor([word]), torch.inf)  # noqa: E731
    assert engine.generate("the", max_new_tokens=2, logits_processor=forcing).text == "cat cat"
    assert len(engine.generate(ids(32), ignore_eos=True).token_ids) == 31
    with pytest.raises(regraft.RequestError, match="in its continuation, it has 33 tokens"):
        engine.score(ids(3), ids(33))


def test_a_float64_model():
    engine = either_mode(model := tiny_model("llama").double())
    assert "float64" in engine.report.reason
    assert_matches(engine, model)


def test_what_cannot_run_at_all_says_what_to_do():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with pytest.raises(regraft.UnsupportedModelError, match="set_attn_implementation"):
        regraft.wrap(transformers.ViTModel(transformers.ViTConfig(**sizes)))
    with pytest.raises(regraft.UnsupportedModelError, match="meta device"):
        regraft.wrap(tiny_model("llama").to("meta"))
