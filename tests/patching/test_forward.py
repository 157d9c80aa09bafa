"""A patched `forward` against the stock one."""

import copy
import functools
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import regraft
from tests.conform import TOLERANCE
from tests.encoders import letter_tokenizer, padded_batch, tiny_encoder
from tests.engine.harness import gap, ids
from tests.zoo import tiny_model

SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"
ROWS = [ids(9), ids(20), ids(2)]
BATCH = padded_batch(ROWS, 0)
KEPT = BATCH["attention_mask"].bool()

pytestmark = pytest.mark.filterwarnings("ignore:regraft runs")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def patched(model_type="bert", head=SEQUENCE, **fields):
    """The model, its engine, and a copy that is not patched."""
    stock = copy.deepcopy(model := tiny_encoder(model_type, head, **fields))
    return model, regraft.patch(model), stock


def assert_same(model, engine, stock, served, *args, tolerance=TOLERANCE, **inputs):
    steps, actual, expected = engine.stats.steps, model(*args, **inputs), stock(*args, **inputs)
    assert (type(actual), engine.stats.steps > steps) == (type(expected), served)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
    for one, other in zip(actual[:], expected[:], strict=True):
        if isinstance(other, torch.Tensor):
            if served and other.ndim == 3 and "attention_mask" in inputs:
                other = other * inputs["attention_mask"][..., None]
            assert one.dtype == other.dtype
            assert gap(one, other) < tolerance


@pytest.mark.parametrize(
    ("model_type", "head", "left"),
    [
        ("bert", "", False),
        ("bert", SEQUENCE, False),
        ("bert", "ForMaskedLM", False),
        ("albert", "", False),
        ("distilbert", TOKEN, False),
        ("electra", SEQUENCE, False),
        ("roberta", TOKEN, True),
        ("roberta", SEQUENCE, False),  # its head reads the first place
        ("modernbert", SEQUENCE, True),
        ("gpt2", SEQUENCE, False),
        ("llama", SEQUENCE, True),
        ("qwen3", "", True),
    ],
)
def test_outputs_are_the_stock_ones(model_type, head, left):
    case = patched(model_type, head, use_cache=False)
    for side, served in (("right", True), ("left", left)):
        assert_same(*case, served, **padded_batch(ROWS, case[0].config.pad_token_id, side))
    assert_same(*case, True, torch.tensor([ids(7), ids(7, 1)]))
    assert_same(*case, True, torch.tensor([ids(7)]), return_dict=False)
    assert case[1].report.replayed


def test_token_types_and_inference_mode():
    with torch.inference_mode():
        assert_same(*patched(), True, **BATCH, token_type_ids=(torch.arange(20) > 4).long().repeat(3, 1))


def test_bfloat16():
    model = tiny_encoder("bert").bfloat16()
    assert_same(model, regraft.patch(model), copy.deepcopy(model), True, tolerance=0.2, **BATCH)


def test_losses():
    assert_same(*patched(), True, **BATCH, labels=torch.tensor([0, 2, 1]))
    case, labels = patched(head=TOKEN), BATCH["input_ids"] % 3
    assert_same(*case, True, **BATCH, labels=labels.masked_fill(~KEPT, -100))
    assert_same(*case, False, **BATCH, labels=labels)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"output_hidden_states": True}, "sets output_hidden_states"),
        ({"position_ids": torch.arange(20)[None] + 3}, "sets position_ids"),
        ({"attention_mask": KEPT & (torch.arange(20) != 1)}, "more than padding"),
        ({"attention_mask": KEPT & torch.tensor([[True], [True], [False]])}, "more than padding"),
        ({"input_ids": BATCH["input_ids"].masked_fill(~KEPT, 4)}, "tokens other than"),
        ({"input_ids": None, "inputs_embeds": torch.ones(3, 20, 32)}, "sets inputs_embeds"),
    ],
)
def test_other_inputs_go_to_the_stock_code(changes, reason, caplog):
    assert_same(*patched(head=""), False, **BATCH | changes)
    assert reason in caplog.text


def test_modes_and_hooks_go_to_the_stock_code():
    case = model, _, stock = patched(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    for mode in (torch.enable_grad, functools.partial(torch.autocast, "cpu")):
        with mode():
            assert_same(*case, False, **BATCH)
    model.dropout.train()
    assert_same(*case, False, **BATCH)
    hooks = [each.bert.pooler.register_forward_hook(lambda *args: -args[2]) for each in (model.eval(), stock)]
    assert_same(*case, False, **BATCH)
    for hook in hooks:
        hook.remove()
    assert_same(*case, True, **BATCH)


def test_outputs_that_only_the_stock_code_has():
    case = patched("llama")
    assert_same(*case, False, **BATCH)  # a cache
    assert_same(*case, True, **BATCH, use_cache=False)
    case = patched(head="ForQuestionAnswering", num_labels=2)
    assert_same(*case, False, **BATCH)  # scores of padded places, which an argmax would read
    assert_same(*case, True, torch.tensor([ids(8)]))
    assert_same(*patched("mpnet"), False, **padded_batch(ROWS, 1))


def test_bad_inputs_raise_the_stock_error():
    model, _, _ = patched()
    with pytest.raises(IndexError):
        model(torch.tensor([[5, 9999]]))
    with pytest.raises(IndexError):
        model(torch.tensor([[5, 6]]), token_type_ids=torch.tensor([[0, 2]]))
    with pytest.raises(RuntimeError):
        model(torch.tensor([ids(67)]))
    with pytest.raises(ValueError, match="batch_size"):
        model(**BATCH, labels=torch.tensor([0]))
    assert model(**BATCH).logits.shape == (3, 3)


def test_a_few_tokens_do_not_pay_for_reading_a_large_table():
    case = patched(head="", vocab_size=1 << 17)
    assert_same(*case, False, **BATCH)
    assert_same(case[0], regraft.patch(case[0], frozen=True), case[2], True, **BATCH)


def test_training_goes_on_and_is_followed_without_a_rebuild():
    model, engine, stock = patched()
    before = model(**BATCH).logits
    with torch.enable_grad():
        model.train()(**BATCH).logits.square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    stock.load_state_dict(model.state_dict())
    assert_same(model.eval(), engine, stock, True, **BATCH)
    assert gap(model(**BATCH).logits, before) > 10 * TOLERANCE
    assert gap(engine.classify(ROWS, progress=False), stock(**BATCH).logits) < TOLERANCE
    assert engine._loop.lifecycle.builds == 1


def test_a_rebuild_does_not_see_the_patch():
    case = model, engine, stock = patched(head="")
    for each in (model, stock):
        each.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.ReLU().eval()
    assert_same(*case, True, **BATCH)
    assert engine.report.replayed


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_wrapper_around_forward_runs_once(wrapped_first):
    def negate(model):
        inner = model.forward

        @functools.wraps(inner)
        def forward(*args, **kwargs):
            return type(output := inner(*args, **kwargs))(last_hidden_state=-output[0])

        model.forward = forward
        return model

    model, stock = tiny_encoder("bert"), negate(tiny_encoder("bert"))
    engine = regraft.patch(negate(model) if wrapped_first else model)
    assert_same(model if wrapped_first else negate(model), engine, stock, False, **BATCH)
    assert gap(engine.embed(ROWS[0], None)[0], stock(torch.tensor(ROWS[:1]))[0][0]) < TOLERANCE
    assert engine.report.replayed
    regraft.unpatch(model)
    assert engine.model is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_model_of_its_own(duplicate):
    model, engine, stock = patched()
    other = duplicate(model)
    for each in (other, stock):
        each.classifier.weight.neg_()
    assert_same(other, engine, stock, False, **BATCH)
    assert_same(other, regraft.patch(other), stock, True, **BATCH)
    assert b"regraft" not in pickle.dumps(model)


def test_saving_unpatching_and_collecting(tmp_path):
    model, engine, stock = patched()
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert regraft.patch(model) is engine
    model.save_pretrained(tmp_path)
    assert_same(model, engine, type(model).from_pretrained(tmp_path), True, **BATCH)
    regraft.unpatch(model)
    assert (set(vars(model)), engine.model) == (set(vars(stock)), None)
    references = weakref.ref(model), weakref.ref(regraft.patch(model))
    model(**BATCH)
    del model
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_patched_body_is_not_its_models_patch():
    model = tiny_model("llama")
    inner, outer = regraft.patch(model.model), regraft.patch(model)
    model.generate(torch.tensor([ids(3)]), max_new_tokens=2)
    assert (inner.model, outer.stats.generated_tokens) == (None, 2)


def test_a_peft_model():
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    stock = copy.deepcopy(model := peft.get_peft_model(tiny_encoder("bert", SEQUENCE), config).eval())
    assert_same(model, engine := regraft.patch(model), stock, True, **BATCH)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same(model, engine, stock, True, **BATCH)


def test_threads():
    model, _, stock = patched()
    batches = [padded_batch([ids(5 + seed, seed), ids(9, seed)], 0) for seed in range(12)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(torch.no_grad()(lambda batch: model(**batch).logits), batches))
    assert all(gap(x, stock(**batch).logits) < TOLERANCE for x, batch in zip(outputs, batches, strict=True))


def _numbers(result):
    """Those of a pipeline's result."""
    if isinstance(result, dict | list):
        return [x for each in (result.values() if isinstance(result, dict) else result) for x in _numbers(each)]
    return [] if isinstance(result, str | None) else [float(result)]


@pytest.mark.parametrize(
    ("task", "head", "options"),
    [
        ("text-classification", SEQUENCE, {"batch_size": 2}),
        ("token-classification", TOKEN, {"batch_size": 2}),
        ("feature-extraction", "", {}),
        ("fill-mask", "ForMaskedLM", {"batch_size": 2}),
        ("zero-shot-classification", SEQUENCE, {"batch_size": 2, "candidate_labels": ["cat", "weather"]}),
    ],
)
def test_pipelines(task, head, options):
    tokenizer, texts = letter_tokenizer(), ["The [MASK] sat.", "It will [MASK] all day, they say."]
    model = tiny_encoder("bert", head, vocab_size=len(tokenizer))
    pipeline = transformers.pipeline(task, model=model, tokenizer=tokenizer, device="cpu")
    expected, engine = pipeline(texts, **options), regraft.patch(pipeline.model)
    assert gap(_numbers(pipeline(texts, **options)), _numbers(expected)) < TOLERANCE
    assert engine.stats.steps
