"""Each type of tensor gives the weights that `gguf` and transformers read from it."""

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.adapter.rewrite.quantizing import quantized_in
from tests.conform import deviation
from tests.gguf_files.writing import load, tensors_of, write

KEPT = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()
OTHERS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0".split()
PROMPT = list(range(20, 41))
GREEDY = {"max_new_tokens": 5, "logprobs": True, "ignore_eos": True}


@pytest.mark.parametrize("kinds", [KEPT[:8], KEPT[5:], OTHERS[:8], [*OTHERS[8:], "F16", "BF16", "F32"]], ids="-".join)
def test_weights_are_exact_and_the_report_says_how_they_are_held(tmp_path, kinds):
    tensors = tensors_of(kinds)
    write(tmp_path / "model.gguf", tensors)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    with regraft.load(tmp_path, gguf_file="model.gguf", dtype="float32") as engine:
        for name, weight in stock.state_dict().items():
            assert torch.equal(engine.model.state_dict()[name], weight), name
        types = [kind.name for _, kind in tensors.values()]
        kept = {name.split()[0]: count for name, count in engine.report.replaced.items() if name.endswith(" weights")}
        assert kept == {kind: types.count(kind) for kind in kinds if kind in KEPT}  # a tied head counts once
        assert engine.report.dequantized == {kind: types.count(kind) for kind in kinds if kind in OTHERS}
        assert ("dequantised" in repr(engine.report)) == (not kept)
        assert engine.report.replayed
        assert deviation(stock, PROMPT, engine.generate(PROMPT, **GREEDY)) < (0.1 if kept else 1e-3)


@pytest.mark.parametrize(("kinds", "expanded"), [(["Q4_K"], {}), (["Q4_K", "Q5_K"], {"Q4_K": 1, "Q5_K": 1})])
def test_experts_are_joined_as_codes_if_their_halves_have_one_type(tmp_path, kinds, expanded):
    tensors = tensors_of(kinds, experts=3)
    path = write(tmp_path / "model.gguf", tensors)
    halves = [torch.from_numpy(gguf.dequantize(*tensors[f"blk.0.ffn_{half}_exps.weight"])) for half in ("gate", "up")]
    with regraft.load(path, dtype="float32") as engine:
        joined = engine.model.model.layers[0].mlp.experts.gate_up_proj
        assert torch.equal(joined, torch.cat(halves, 1))
        assert (engine.report.dequantized, not quantized_in(joined)) == (expanded, bool(expanded))
        assert deviation(load(path, keep_codes=False)[0], PROMPT, engine.generate(PROMPT, **GREEDY)) < 0.1


@pytest.mark.parametrize(("kind", "dtype"), [("F32", torch.float32), ("F16", torch.float16), ("Q4_0", torch.bfloat16)])
def test_the_dtype_follows_the_file(tmp_path, kind, dtype):
    assert load(write(tmp_path / "model.gguf", tensors_of([kind])), dtype="auto")[0].dtype == dtype


def test_the_engine_needs_no_file_and_takes_overrides(tmp_path):
    path = write(tmp_path / "sha256-0123")  # as Ollama names it
    expected = load(path, keep_codes=False, config_overrides={"rope_theta": 50.0})[0]
    with regraft.load(path, dtype="float32", backend="torch", config_overrides={"rope_theta": 50.0}) as engine:
        path.write_bytes(b"")
        assert engine.model.config.rope_parameters["rope_theta"] == 50
        assert deviation(expected, PROMPT, engine.generate(PROMPT, **GREEDY)) < 1e-3


def test_options_beside_a_file(tmp_path):
    defaults = {"general.sampling.top_k": -1, "general.sampling.temp": 0.7}
    path = write(tmp_path / "model.gguf", tensors_of(["Q8_0"]), changes=defaults)
    with pytest.warns(UserWarning, match="quantised already"):
        engine = regraft.load(path, quantization="int4")
    with engine:
        expected = engine.generate(PROMPT, max_new_tokens=9, temperature=0, ignore_eos=True)
        assert engine.generate(PROMPT, max_new_tokens=1).token_ids
    with regraft.load(path, speculation=regraft.Draft(path)) as engine:
        assert engine.generate(PROMPT, max_new_tokens=9, temperature=0, ignore_eos=True).token_ids == expected.token_ids
        assert engine.stats.accepted_tokens
    with pytest.raises(regraft.CheckpointError, match=r"not read from GGUF files, such as .*model\.gguf"):
        regraft.load(path, speculation="mtp")
