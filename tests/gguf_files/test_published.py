"""Real checkpoints, through llama.cpp's own converter and quantiser."""

import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
from tests.engine.harness import scores_of
from tests.gguf_files.writing import LLAMA_CPP, load, needs_llama_cpp

pytestmark = [pytest.mark.checkpoint, needs_llama_cpp]
needs_quantizer = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on the PATH")
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = [
    {"role": "user", "content": "In 1,234 words or fewer: what is the capital of France, naïvely?"},
    {"role": "assistant", "content": "The capital of France is Paris, which lies on the river Seine."},
]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SMOL, "Q8_0"),
        *(pytest.param(*each, marks=needs_quantizer) for each in [(SMOL, "Q4_K_M"), (GRANITE, "Q4_K_M")]),
    ],
)
def test_a_converted_checkpoint(tmp_path, name, kind):
    folder = snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", "*.txt"])
    path = tmp_path / "model.gguf"
    convert = [sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype"]
    subprocess.run([*convert, "q8_0" if kind == "Q8_0" else "bf16"], check=True, capture_output=True)
    if kind != "Q8_0":
        subprocess.run(["llama-quantize", path, path := tmp_path / "small.gguf", kind], check=True, capture_output=True)

    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, return_dict=False)
    with regraft.load(path) as engine:
        assert engine.tokenizer.apply_chat_template(CHAT, return_dict=False) == ids
        assert (engine.report.replayed, engine.report.dequantized) == (True, {})
        ours = torch.tensor(engine.score(ids).logprobs)
        reply = engine.chat([{"role": "user", "content": "Name the capital of France."}], max_new_tokens=99)
    assert "Paris" in reply.text
    assert reply.finish_reason != "length"
    dequantized = scores_of(load(path, keep_codes=False)[0], ids)
    rounding = (dequantized - scores_of(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids)).abs()
    assert rounding[-15:].mean() < (
        0.1 if kind == "Q8_0" else 0.6
    )  # the reply, as no model has learnt to write prompts
    assert (ours - dequantized)[-15:].abs().mean() < 0.15
