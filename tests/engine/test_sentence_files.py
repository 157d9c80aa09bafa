"""`embed` with no pooling, and `patch`, against sentence-transformers."""

import json
import shutil

import pytest
import torch

import regraft
from tests.conform import TOLERANCE
from tests.encoders import letter_tokenizer, tiny_encoder
from tests.engine.harness import gap, ids, paged

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["The Cat [SEP] sat", "A", "A long text, which has More Letters than the checkpoint lets a text have."]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
BODY, MODEL, POOLING = "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"


def save_body(folder, model):
    model.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    body = modules.Transformer(save_body(tmp_path_factory.mktemp("body"), tiny_encoder("bert")), max_seq_length=24)
    stages = modules.Pooling(32), modules.Dense(32, 8, use_residual=True), modules.Normalize()
    folder = tmp_path_factory.mktemp("sentence")
    st.SentenceTransformer(modules=[body, *stages], device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def edit(folder, name, **fields):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))


def edit_modules(folder, change):
    (folder / "modules.json").write_text(json.dumps(change(json.loads((folder / "modules.json").read_text()))))


def encode(folder, texts=TEXTS, **options):
    return st.SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True, **options)


def embed(folder, texts=TEXTS, **options):
    return regraft.load(folder, device="cpu").embed(texts, progress=False, **options)


def test_load_and_wrap(saved):
    expected, model = encode(saved), st.SentenceTransformer(str(saved), device="cpu")[0]
    assert gap(embed(saved), expected) < TOLERANCE
    engine = paged(model.model, model.tokenizer)
    assert gap(engine.embed(TEXTS[0]), expected[:1]) < TOLERANCE
    assert engine.embed([]).shape == (0, 8)
    assert gap(engine.embed(TEXTS[2], truncation=False), expected[2:]) > 10 * TOLERANCE
    raw = engine.embed(TEXTS, normalize=False, progress=False)
    assert gap(raw / raw.norm(dim=1, keepdim=True), expected) < TOLERANCE < gap(raw, expected)


@pytest.mark.parametrize(("modes", "include_prompt"), [(MODES, True), (MODES, False), ("lasttoken", False)])
def test_poolings_and_prompts(folder, modes, include_prompt):
    edit_modules(folder, lambda listed: listed[:2])
    edit(folder, POOLING, pooling_mode=modes, include_prompt=include_prompt)
    edit(folder, MODEL, prompts={"query": "ask: ", "document": "Text: "}, default_prompt_name="document")
    assert gap(embed(folder), encode(folder)) < TOLERANCE
    expected = encode(folder, prompt_name="query", normalize_embeddings=True)
    assert gap(embed(folder, prompt_name="query", normalize=True), expected) < TOLERANCE


def test_older_files_with_lower_case_and_a_cut_vector(folder):
    (folder / BODY).write_text(json.dumps({"max_seq_length": 16, "do_lower_case": True}))
    flags = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / POOLING).write_text(json.dumps(flags))
    edit(folder, MODEL, truncate_dim=5)
    assert gap(embed(folder), encode(folder)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        (BODY, {"transformer_task": "fill-mask"}, "transformer_task"),
        (BODY, {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (POOLING, {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "mine.Swish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_what_cannot_be_followed_is_named(folder, name, fields, named):
    edit(folder, name, **fields)
    with pytest.raises(regraft.UnsupportedModelError, match=named):
        embed(folder)


def test_unknown_and_damaged_modules(folder):
    engine = regraft.load(folder, device="cpu")
    edit(folder, BODY, max_seq_length="long")
    with pytest.raises(regraft.CheckpointError, match="max_seq_length='long'"):
        engine.embed(TEXTS)
    edit_modules(folder, lambda listed: [*listed, {"type": "mine.Normalize", "path": ""}])
    with pytest.raises(regraft.UnsupportedModelError, match=r"module 4 .* mine\.Normalize"):
        engine.embed(TEXTS)
    (folder / "modules.json").unlink()
    for each in (engine, paged(tiny_encoder("bert"))):
        with pytest.raises(regraft.RequestError, match="Give pooling="):
            each.embed(ids(3))


def test_bad_arguments(folder):
    edit(folder, MODEL, prompts={"query": "ask: "}, default_prompt_name="query")
    engine = regraft.load(folder, device="cpu")
    with pytest.raises(regraft.RequestError, match=r"Prompt 1: .*only before text"):
        engine.embed(["a", ids(3)])
    with pytest.raises(regraft.RequestError, match="no prompt_name 'other'"):
        engine.embed("a", prompt_name="other")
    with pytest.raises(regraft.RequestError, match="Leave pooling out"):
        engine.embed("a", "mean", prompt_name="query")


def test_patching_a_sentence_transformer(saved):
    model = st.SentenceTransformer(str(saved), device="cpu")
    engine = regraft.patch(model)
    assert gap(model.encode(TEXTS), encode(saved)) < TOLERANCE
    assert engine.stats.steps
    assert engine.tokenizer is model.tokenizer
    assert regraft.patch(model[0].model) is engine
    regraft.unpatch(model)
    assert engine.model is None
    with pytest.raises(regraft.UnsupportedModelError, match="holds 0 transformers models"):
        regraft.patch(st.SentenceTransformer(modules=[modules.Pooling(32)]))


def test_patching_a_cross_encoder(tmp_path):
    model = st.CrossEncoder(save_body(tmp_path, tiny_encoder("bert", "ForSequenceClassification")), device="cpu")
    expected, engine = model.predict(pairs := [("Which?", text) for text in TEXTS]), regraft.patch(model)
    assert gap(model.predict(pairs), expected) < TOLERANCE
    assert engine.stats.steps


@pytest.mark.checkpoint
def test_a_published_checkpoint():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "A graft and a cutting. " * 60]
    model = st.SentenceTransformer(name, device="cpu")
    expected, engine = model.encode(texts), regraft.patch(model)
    assert gap(model.encode(texts), expected) < 1e-5
    assert engine.stats.steps
    assert gap(embed(name, texts), expected) < 1e-5
