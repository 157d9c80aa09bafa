"""Tiny models go through llama.cpp's own converter, and must come back as they were."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

import regraft
from regraft.adapter.checkpoint.gguf.config import ARCHITECTURES
from regraft.adapter.checkpoint.gguf.files import open_checkpoint
from regraft.adapter.checkpoint.gguf.reader import GgufFile
from tests.gguf_files.writing import LLAMA_CPP, load, logprobs, needs_llama_cpp
from tests.zoo import FULL, SLIDING, VOCAB, tiny_config, tiny_model

pytestmark = needs_llama_cpp
PROMPT = torch.randint(VOCAB, (40,), generator=torch.Generator().manual_seed(0)).tolist()


def rope(kind, theta=500.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


# What a file cannot state is set as in the published models.
NO_WINDOW = {"use_sliding_window": False, "layer_types": [FULL] * 2}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128, beta_fast=8.0)
LONG = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 5.0, 7.0, 9.0]}
GEMMA3 = {FULL: rope("linear", 900.0, factor=8.0)["rope_parameters"], SLIDING: rope("default")["rope_parameters"]}
GEMMA4 = {"num_hidden_layers": 4, "final_logit_softcapping": 5.0}
QWEN35 = {"linear_value_head_dim": 32, **rope("default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1])}
FALCON = {"ffn_hidden_size": 256}
CASES = {
    "llama": {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama 3": {"max_position_embeddings": 131072, **rope("llama3", 5e5, **LLAMA3)},
    "llama other-factors": rope("llama3", **LLAMA3 | {"original_max_position_embeddings": 32}),
    "llama --fuse-qkv": {"attention_bias": True, **rope("linear", factor=3.0)},
    "mistral --split-max-tensors=9": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "granite": {},
    "granitemoe": {"tie_word_embeddings": True},
    "granitemoeshared": {},
    "qwen2": NO_WINDOW | YARN,
    "qwen3": NO_WINDOW | {"head_dim": 32},
    "qwen2_moe": NO_WINDOW | {"mlp_only_layers": []},
    "qwen3_moe": {"use_sliding_window": False, "mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text --no-mtp": QWEN35,
    "qwen3_5_moe_text --no-mtp --fuse-gate-up-exps": QWEN35 | {"linear_value_head_dim": 16},
    "gemma": {"head_dim": 32},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {
        "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL],
        "rope_parameters": GEMMA3,
    },
    "gemma4_text": GEMMA4 | {"use_double_wide_mlp": True},
    "gemma4_text dense": GEMMA4 | {
        "enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None,
        "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "phi3": {"original_max_position_embeddings": 32, **rope("longrope", partial_rotary_factor=0.75, **LONG)},
    "gpt_oss": {"max_position_embeddings": 131072},
    "minimax_m2": {"rotary_dim": 8},
    "lfm2": {"intermediate_size": 192},
    "mamba": {},
    "falcon_mamba": {},
    "falcon": FALCON,
    "falcon 7b": FALCON | {"new_decoder_architecture": False, "num_kv_heads": 1},
    "bloom": {},
    "gpt2": {"n_ctx": 512},
    "stablelm": {"use_qkv_bias": True},
    "starcoder2": {"sliding_window": 4096},
    "nemotron": {},
    "t5": {"num_decoder_layers": 1},
    "umt5": {"tie_word_embeddings": False},
}  # fmt: skip
QUANTIZED = ["llama --fuse-qkv", "granitemoe", "gpt_oss", "gpt2", "bloom", "mamba", "gemma4_text"]
QUANTIZED += ["qwen3_5_text --no-mtp", "qwen3_5_moe_text --no-mtp --fuse-gate-up-exps"]


@functools.cache
def original(case):
    model_type, layers = case.split()[0], CASES[case].get("num_hidden_layers", 2)
    if "t5" in model_type:
        torch.manual_seed(0)
        sizes = {"vocab_size": VOCAB, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 2}
        config = AutoConfig.for_model(model_type, **sizes, decoder_start_token_id=0, **CASES[case])
        return AutoModelForSeq2SeqLM.from_config(config).eval()
    fewer = {"n_layer" if model_type in ("gpt2", "bloom") else "num_hidden_layers": layers}
    if kinds := vars(tiny_config(model_type)).get("layer_types"):
        fewer["layer_types"] = kinds[:layers]
    return tiny_model(model_type, **fewer | CASES[case])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives the file of a case and a type."""
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for case in CASES:
        original(case).save_pretrained(folder := root / case)
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * VOCAB}, "added_tokens": []}))
        flags = [word for word in case.split() if word.startswith("--")]
        for kind in ["f32", "q8_0"][: 1 + (case in QUANTIZED)]:
            jobs.append([str(folder), "--outtype", kind, "--outfile", str(folder / f"{kind}.gguf"), *flags])
    script = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, script, LLAMA_CPP, json.dumps(jobs)], check=True)
    return lambda case, kind="f32": max((root / case).glob(f"{kind}*.gguf"))


def test_every_architecture_comes_back(converted, subtests):
    seen = set()
    for case in CASES:
        with subtests.test(case):
            model, _ = load(converted(case))
            torch.testing.assert_close(logprobs(model, PROMPT), logprobs(original(case), PROMPT), atol=2e-4, rtol=0)
            seen.add(GgufFile(open_checkpoint(converted(case)).paths()).metadata["general.architecture"])
    assert seen == set(ARCHITECTURES)
    assert load(converted("llama 3"))[0].config.rope_parameters == original("llama 3").config.rope_parameters
    assert load(converted("starcoder2"))[0].config.sliding_window == 4096
    for case in QUANTIZED:
        with subtests.test(f"{case} in Q8_0"):
            floats, _ = load(converted(case, "q8_0"), keep_codes=False)
            expected = logprobs(floats, PROMPT)
            assert (expected - logprobs(original(case), PROMPT)).abs().median() < 0.1
            with regraft.load(converted(case, "q8_0"), dtype="float32", backend="torch") as engine:
                assert engine.report.replaced["Q8_0 weights"] > 4
                assert engine.report.dequantized == ({"Q8_0": 1} if "5_moe" in case else {})
                (actual,) = engine.generate([PROMPT[:-1]], max_new_tokens=1, top_logprobs=5)[0].top_logprobs
            torch.testing.assert_close(torch.tensor([*actual.values()]), expected[-2, [*actual]], atol=1e-3, rtol=0)
