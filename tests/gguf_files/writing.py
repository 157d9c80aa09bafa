"""GGUF files of a tiny Llama from the `gguf` package's writer, and what the tests of such files share."""

import sys
from pathlib import Path

import gguf
import numpy
import pytest
import torch

from regraft.adapter.checkpoint.gguf.files import open_checkpoint
from regraft.adapter.checkpoint.gguf.loading import load_gguf

LLAMA_CPP = Path(sys.prefix) / "llama.cpp"
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP.is_dir(), reason=f"no {LLAMA_CPP}; run scripts/fetch-converter")


def load(path, **options):
    return load_gguf(open_checkpoint(path), **{"dtype": torch.float32, "device": torch.device("cpu")} | options)


@torch.no_grad()
def logprobs(model, ids):
    model.set_attn_implementation("eager")  # the others drop soft caps
    return model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)
