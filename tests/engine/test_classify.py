"""`classify` against the model's own forward pass, one unpadded prompt at a time."""

import copy

import peft
import pytest
import torch
import transformers

import regraft
from tests.conform import TOLERANCE
from tests.encoders import shared_tokenizer, tiny_encoder
from tests.engine.harness import assert_idle, either_mode, gap, ids, paged, shared_engine

SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"
PROMPTS = [[*each, 2] for each in (ids(9), ids(40), ids(1), ids(9, 1))]  # BART's head reads the state at EOS
PAIRS = [{"text": "Is it so?", "text_pair": "It is so, and more."}, {"text": "No", "text_pair": "Yes"}]


@torch.no_grad()
def assert_classifies(engine, model, prompts=PROMPTS, tolerance=TOLERANCE):
    actual = engine.classify(prompts, progress=False)
    for logits, prompt in zip(actual, prompts, strict=True):
        assert logits.dtype == torch.float32
        assert gap(logits, model(input_ids=torch.tensor([prompt])).logits[0]) < tolerance
    assert_idle(engine)
    return actual


@pytest.mark.parametrize("head", [SEQUENCE, TOKEN])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert", "electra", "albert", "qwen3"])
def test_the_body_runs_in_steps(model_type, head):
    engine = paged(model := tiny_encoder(model_type, head), max_batch_tokens=24)
    assert type(assert_classifies(engine, model)) is (torch.Tensor if head == SEQUENCE else list)
    assert engine.report.replayed
    assert engine.stats.prompt_tokens == sum(map(len, PROMPTS))
    empty = engine.classify([])
    assert empty.shape == (0, 3) if head == SEQUENCE else empty == []


@pytest.mark.never_paged
@pytest.mark.parametrize(("model_type", "head"), [("mpnet", TOKEN), ("deberta-v2", SEQUENCE), ("bart", SEQUENCE)])
def test_fallback_mode(model_type, head):
    assert_classifies(either_mode(model := tiny_encoder(model_type, head)), model)


@pytest.mark.parametrize("pad_token", [None, 2])
def test_a_reward_model_finds_its_last_token_as_its_own_code_does(pad_token):
    engine = paged(model := tiny_encoder("llama", SEQUENCE, num_labels=1, pad_token_id=pad_token))
    assert assert_classifies(engine, model).shape == (4, 1)
    assert engine.stats.steps


def test_more_prompts_than_are_held_at_once():
    prompts = [ids(20 + seed % 40, seed) for seed in range(70)]
    assert_classifies(paged(model := tiny_encoder("bert", SEQUENCE)), model, prompts)


def test_bfloat16():
    model = tiny_encoder("bert", SEQUENCE).bfloat16()
    assert_classifies(paged(model), copy.deepcopy(model).float(), tolerance=0.1)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("bert", {}), ("distilbert", {}), ("deberta-v2", {}), ("deberta-v2", {"type_vocab_size": 2})],
)
@torch.no_grad()
def test_pairs_texts_and_a_tokenizers_output(model_type, fields):
    model, tokenizer = tiny_encoder(model_type, SEQUENCE, **fields), shared_tokenizer()
    engine, batch = either_mode(model, tokenizer), tokenizer(*zip(*map(dict.values, PAIRS), strict=True), padding=True)
    expected = model(**batch.convert_to_tensors("pt")).logits
    assert gap(engine.classify(batch, progress=False), expected) < TOLERANCE
    assert gap(engine.classify(PAIRS[0]), expected[:1]) < TOLERANCE
    text = model(**tokenizer("Alone", return_tensors="pt")).logits[0]
    mixed = engine.classify([PAIRS[1], "Alone", tokenizer.encode("Alone"), PAIRS[0]], progress=False)
    assert gap(mixed, torch.stack([expected[1], text, text, expected[0]])) < TOLERANCE


@torch.no_grad()
def test_embeddings():
    engine = paged(model := tiny_encoder("bert", SEQUENCE))
    embedded = model.get_input_embeddings()(torch.tensor(ids(5)))
    assert gap(engine.classify(embedded), model(inputs_embeds=embedded[None]).logits) < TOLERANCE


def test_bad_prompts_are_refused_before_any_work():
    engine = paged(tiny_encoder("bert", SEQUENCE), shared_tokenizer())
    bad = [("a", "b"), {"text": "a", "pair": "b"}, {"text_pair": "b"}, "", "a" * 70, [9999], {"text": ""}, 7]
    with pytest.raises(regraft.RequestError, match=r"(?s)tuple of texts.*it has pair.*truncation=True") as error:
        engine.classify(["Good", *bad])
    assert (error.value.indices, engine.stats.steps) == (list(range(1, 9)), 0)


def test_a_model_with_no_head():
    with pytest.raises(regraft.UnsupportedModelError, match=r"no classification head. Use engine\.embed"):
        paged(tiny_encoder("bert")).classify(ids(3))
    with pytest.raises(regraft.UnsupportedModelError, match="no classification head"):
        shared_engine("llama").classify(ids(3))


def test_changes_to_the_head_and_the_pooler_are_followed():
    engine = paged(model := tiny_encoder("bert", SEQUENCE))
    results = [assert_classifies(engine, model)]
    for change in (
        model.classifier.weight.data.neg_,
        lambda: model.bert.pooler.dense.bias.data.add_(1),
        lambda: setattr(model.bert.pooler, "activation", torch.nn.ReLU()),
    ):
        change()
        results.append(assert_classifies(engine, model))
        assert gap(*results[-2:]) > 10 * TOLERANCE


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
@pytest.mark.parametrize("name", ["classifier", "base_model.encoder.layer.0.output", ""])
def test_hooks_run_once_for_each_prompt(model_type, name):
    engine, calls = either_mode(model := tiny_encoder(model_type, SEQUENCE)), []
    plain = assert_classifies(engine, model)

    def hook(module, args, output):
        calls.append(module)
        return -output if name else type(output)(logits=-output.logits)

    with model.get_submodule(name).register_forward_hook(hook):
        assert gap(assert_classifies(engine, model), plain) > 10 * TOLERANCE
    assert calls == [model.get_submodule(name)] * 2 * len(PROMPTS)
    assert_classifies(engine, model)


def test_a_hook_on_the_pooler():
    engine = paged(model := tiny_encoder("bert", SEQUENCE))
    model.bert.pooler.register_forward_hook(lambda module, args, output: output + args[0].mean(1))
    assert_classifies(engine, model)


class _Mixed(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        output = self.bert(input_ids, attention_mask, token_type_ids, output_hidden_states=self.config.reads_layers)
        states = output.hidden_states[1] if self.config.reads_layers else output.last_hidden_state
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=self.classifier(states.mean(1)))


@pytest.mark.parametrize("reads_layers", [False, True])
def test_a_head_that_reads_padding_or_earlier_layers_and_starts_at_zero(reads_layers):
    model = tiny_encoder("bert", SEQUENCE, reads_layers=reads_layers)
    model.__class__, weight = _Mixed, model.classifier.weight.detach().clone()
    model.classifier.weight.data.zero_()
    assert_classifies(engine := paged(model), model)
    model.classifier.weight.data.copy_(weight)
    assert_classifies(engine, model)


class _Typed(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        output = super().forward(input_ids, attention_mask, token_type_ids)
        return type(output)(logits=output.logits + (type(self.classifier) is torch.nn.Linear))


def test_a_head_that_tells_the_engines_linears_from_its_own():
    model = tiny_encoder("bert", SEQUENCE)
    model.__class__ = _Typed
    assert_classifies(paged(model), model)


def test_quantization_applies():
    model = tiny_encoder("bert", SEQUENCE, hidden_size=128, intermediate_size=128)
    engine = paged(model, quantization="int8")
    assert gap(assert_classifies(engine, model, tolerance=0.3), assert_classifies(paged(model), model)) > 1e-4
    assert engine.stats.steps


def test_a_peft_model_in_train_mode():
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    model = peft.get_peft_model(tiny_encoder("bert", SEQUENCE), config).train()
    model.classifier.modules_to_save["default"].weight.data.neg_()
    assert_classifies(engine := paged(model), copy.deepcopy(model).eval())
    assert model.training
    assert engine.stats.steps


@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("name", "head"), [("cross-encoder/ms-marco-MiniLM-L6-v2", SEQUENCE), ("dslim/bert-base-NER", TOKEN)]
)
@torch.no_grad()
def test_published_classifiers(name, head):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for logits, pair in zip(paged(model, tokenizer).classify(PAIRS, progress=False), PAIRS, strict=True):
        assert gap(logits, model(**tokenizer(**pair, return_tensors="pt")).logits[0]) < TOLERANCE


def test_a_bare_pair_is_not_taken_for_two_texts():
    with pytest.raises(regraft.RequestError, match="text_pair"):
        regraft.wrap(tiny_encoder("bert", SEQUENCE)).classify(("query", "passage"))
