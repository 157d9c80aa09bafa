"""`engine.save_pretrained`: regraft gets the same bits back, and transformers the same model."""

import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

import regraft
from regraft.adapter.checkpoint.quantized.integers import _dense_fields, pack_densely
from regraft.adapter.rewrite.quantizing import count_quantized
from tests.adapter.packers import save_packed
from tests.adapter.test_media_loading import whole
from tests.adapter.test_quantized_loading import CASES, small
from tests.engine.harness import ids, scores_of
from tests.saved import save_checkpoint
from tests.text.toy_processors import picture_processor
from tests.zoo import tiny_model

WIDE = {"hidden_size": 64, "intermediate_size": 128}
SIZES = {
    "llama": WIDE | {"tie_word_embeddings": True},
    "qwen2": {"hidden_size": 64, "intermediate_size": 96, "tie_word_embeddings": False},  # a part of a group is left
    "mixtral": WIDE,  # its experts are stored one by one
    "granitemoe": WIDE,  # and its in stacks
    "gpt2": {"n_embd": 64},
    "mamba": {"hidden_size": 64},  # its initialisation reads linears' weights
}
TOKENS = [token % 280 for token in ids(24)]


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))


def stock(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(info.values()), info
    return model


def assert_same_model(folder, engine):
    """The reference kernels do not round their inputs."""
    theirs, exact = stock(folder), regraft.load(folder, backend="torch", dtype="float32")
    assert scores_of(theirs, TOKENS) == pytest.approx(exact.score(TOKENS).logprobs, abs=2e-3)
    held = theirs.state_dict()  # its first pass has unpacked the codes
    for name, tensor in engine.model.state_dict().items():
        assert torch.allclose(held[name], tensor + 0, atol=1e-7), name


def save(engine, folder, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.save_pretrained(folder, **options)
    return " ".join(str(each.message) for each in caught if "saved" in str(each.message))


@pytest.fixture
def never_rounding(monkeypatch):
    def forbid():
        for name in ("quantize", "requantize"):
            monkeypatch.setattr(f"regraft.kernels.cpu.CpuBackend.{name}", lambda *_: pytest.fail("it rounds again"))

    return forbid


@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
@pytest.mark.parametrize("model_type", SIZES)
def test_both_libraries_load_what_is_saved(tmp_path, model_type, quantization, never_rounding):
    original = save_checkpoint(tmp_path / "original", model_type, **SIZES[model_type])
    engine = regraft.load(original, quantization=quantization)
    notice = save(engine, tmp_path / "saved", max_shard_size="40KB")
    never_rounding()
    again = regraft.load(tmp_path / "saved")
    assert again.score(TOKENS) == engine.score(TOKENS)
    assert count_quantized(again.model) == count_quantized(engine.model)
    assert again.tokenizer.chat_template == engine.tokenizer.chat_template
    assert_same_model(tmp_path / "saved", engine)
    if quantization and model_type in ("llama", "mixtral"):
        assert not notice
        assert size_of(tmp_path / "saved") < 0.6 * size_of(original)
    elif quantization and model_type in ("granitemoe", "gpt2"):
        assert "full size" in notice
    save(again, tmp_path / "twice")
    assert regraft.load(tmp_path / "twice").score(TOKENS) == engine.score(TOKENS)


@pytest.mark.parametrize("case", ["gptq", "gptq ordered", "awq", "awq experts", "compressed 8 bits"])
def test_another_librarys_codes(tmp_path, case):
    model_type, packer = CASES[case]
    engine = regraft.load(save_packed(small(model_type), tmp_path, packer(), len)[0])
    notice = save(engine, tmp_path / "saved")
    assert_same_model(tmp_path / "saved", engine)
    assert ("saved as floats" in notice) == (case in ("gptq ordered", "awq experts"))
    assert notice or regraft.load(tmp_path / "saved").score(TOKENS) == engine.score(TOKENS)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_codes_are_packed_as_compressed_tensors_does(bits):
    fields = torch.randint(1 << bits, (3, 77), generator=torch.Generator().manual_seed(0))
    words = pack_densely(fields.to(torch.uint8), bits)
    assert torch.equal(words, pack_to_int32((fields - (1 << bits - 1)).to(torch.int8), bits))
    assert torch.equal(_dense_fields(words, bits)[:, :77], fields.to(torch.uint8))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_live_model_is_saved_as_it_is_now(tmp_path, quantization):
    model = tiny_model("llama", **WIDE)
    engine, config = regraft.wrap(model, quantization=quantization), model.config.to_dict()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    save(engine, tmp_path)
    assert regraft.load(tmp_path).score(TOKENS) == engine.score(TOKENS)
    assert "quantization_config" not in model.config.to_dict().keys() - config.keys()


def test_saving_over_a_checkpoint(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path, **SIZES["llama"])
    engine, before = regraft.load(folder, quantization="int8"), {path: path.read_bytes() for path in tmp_path.iterdir()}
    with monkeypatch.context() as patches:
        patches.setattr(engine.tokenizer, "save_pretrained", lambda folder: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.save_pretrained(folder)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    save(engine, folder, max_shard_size=20_000)
    assert not (tmp_path / "model.safetensors").exists()
    assert regraft.load(folder).score(TOKENS) == engine.score(TOKENS)


def test_saving_loses_and_mixes_nothing(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path / "model", **WIDE)
    tensors = load_file(path := Path(folder, "model.safetensors")) | {"mtp.fc.weight": torch.ones(2, 2)}
    save_file(tensors, path, {"format": "pt"})
    monkeypatch.chdir(tmp_path)
    engine = regraft.load("model")
    monkeypatch.chdir(folder)
    with pytest.raises(FileExistsError, match=r"left out mtp\.fc\.weight"):
        engine.save_pretrained(folder)
    assert "mtp.fc.weight" in save(engine, tmp_path / "saved")
    for name in ("adapter_config.json", "model.fp16.safetensors"):
        (stray := tmp_path / "saved" / name).write_text("{}")
        with pytest.raises(FileExistsError, match=name):
            save(engine, tmp_path / "saved")
        stray.unlink()
    for name in ("modules.json", "chat_template.json", "model.safetensors-00001-of-00001.safetensors"):
        (tmp_path / "saved" / name).write_text("{}")
    assert "already has modules.json" in save(engine, tmp_path / "saved")
    assert not [*tmp_path.glob("saved/chat_template.json"), *tmp_path.glob("saved/*-00001*")]


def test_towers_come_back_and_other_classes_find_the_codes(tmp_path):
    whole("qwen3_5", "Qwen3_5").save_pretrained(tmp_path / "model")
    picture_processor().save_pretrained(tmp_path / "model")
    engine = regraft.load(tmp_path / "model", quantization="int8")
    engine.tokenizer.add_tokens(["graft"])
    save(engine, tmp_path / "saved")
    again = regraft.load(tmp_path / "saved")
    assert (type(again.model), len(again.processor.tokenizer)) == (type(engine.model), len(engine.tokenizer))
    assert again.score(TOKENS[:4]) == engine.score(TOKENS[:4])
    for kind in (transformers.AutoModel, transformers.AutoModelForCausalLM):
        assert not kind.from_pretrained(tmp_path / "saved", output_loading_info=True)[1]["missing_keys"]


def test_a_checkpoints_own_code_is_saved_and_fingerprinted(tmp_path):
    folder = Path(save_checkpoint(tmp_path / "model", **WIDE))
    code = "import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n"
    (folder / "own.py").write_text(code)
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Own"]}))
    save(engine := regraft.load(folder, trust_remote_code=True), tmp_path / "saved")
    again = regraft.load(tmp_path / "saved", trust_remote_code=True)
    assert (type(again.model).__name__, again.score(TOKENS)) == ("Own", engine.score(TOKENS))
    (folder / "own.py").write_text(f"{code}# more\n")
    assert regraft.load(folder, trust_remote_code=True)._origin.files != engine._origin.files


def test_scales_that_no_longer_fit_are_passed_over(tmp_path):
    save(regraft.wrap(tiny_model("gpt2", **SIZES["gpt2"]), quantization="int4"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["transformer.h.0.mlp.c_fc.weight"] += 0.013
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match="does not fit 1 of the matrices"):
        engine = regraft.load(tmp_path)
    assert torch.equal(engine.model.transformer.h[0].mlp.c_fc.weight + 0, tensors["transformer.h.0.mlp.c_fc.weight"])


def test_what_cannot_be_saved_names_the_way(tmp_path):
    engine = regraft.load(save_checkpoint(tmp_path / "model"))
    with pytest.raises(regraft.UnsupportedModelError, match=r"engine\.save_pretrained"):
        engine.model.save_pretrained(tmp_path / "other")
    with pytest.raises(NotADirectoryError, match="is a file"):
        engine.save_pretrained(tmp_path / "model" / "config.json")
    adapted = peft.get_peft_model(tiny_model("llama", **WIDE), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(regraft.UnsupportedModelError, match="merge_and_unload"):
        regraft.wrap(adapted, quantization="int8").save_pretrained(tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.checkpoint
def test_smollm2_in_int4(tmp_path, never_rounding):
    text = "To graft an apple tree, cut a scion in winter and keep it cold until the stock begins to grow."
    engine = regraft.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int4")
    assert not save(engine, tmp_path)
    never_rounding()
    score = engine.score(text)
    assert regraft.load(tmp_path).score(text) == score
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 269_060_552 / 2
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "pack-quantized"
    assert scores_of(stock(tmp_path), engine.tokenizer(text).input_ids) == pytest.approx(score.logprobs, abs=0.5)


@pytest.mark.checkpoint
def test_an_embedder_keeps_its_recipe_and_whisper_its_processor(tmp_path):
    engine = regraft.load("sentence-transformers/all-MiniLM-L6-v2", quantization="int8")
    save(engine, tmp_path / "embedder")
    assert torch.equal(regraft.load(tmp_path / "embedder").embed(["A graft"]), engine.embed(["A graft"]))
    engine = regraft.load("openai/whisper-tiny")
    save(engine, tmp_path / "whisper")
    again, sound = regraft.load(tmp_path / "whisper"), torch.randn(8000, generator=torch.Generator().manual_seed(0))
    features = again.processor(sound.numpy(), sampling_rate=16000, return_tensors="pt")
    assert again.score(features, " Hello") == engine.score(features, " Hello")
