"""GGUF files of a tiny Llama from the `gguf` package's writer, and what the tests of such files share."""

import functools
import itertools
import json
import sys
from pathlib import Path

import gguf
import numpy
import pytest
import torch

from regraft.adapter.checkpoint.gguf.files import open_checkpoint
from regraft.adapter.checkpoint.gguf.loading import load_gguf
from tests.saved import TEMPLATE
from tests.text.toy_tokenizers import byte_level

VOCABULARY, WIDTH = 285, 256
LLAMA_CPP = Path(sys.prefix) / "llama.cpp"
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP.is_dir(), reason=f"no {LLAMA_CPP}; run scripts/fetch-converter")


def load(path, **options):
    return load_gguf(open_checkpoint(path), **{"dtype": torch.float32, "device": torch.device("cpu")} | options)


@torch.no_grad()
def logprobs(model, ids):
    model.set_attn_implementation("eager")  # the others drop soft caps
    more = {"decoder_input_ids": torch.tensor([ids])} if model.config.is_encoder_decoder else {}
    return model(torch.tensor([ids]), use_cache=False, **more).logits[0].float().log_softmax(-1)


@functools.cache
def _sound_blocks(kind):
    """`gguf` cannot write most types. Random bytes reach every code, and some give weights of a usual size."""
    blocks = numpy.random.default_rng(0).integers(256, size=(2048, gguf.GGML_QUANT_SIZES[kind][1]), dtype=numpy.uint8)
    with numpy.errstate(all="ignore"):
        sizes = numpy.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(sizes > 0.01) & (sizes < 0.2)]


def matrix(kind, *shape, seed=0):
    """The data and the type of a random tensor."""
    kind, draws = gguf.GGMLQuantizationType[kind], numpy.random.default_rng(seed)
    if kind.name in ("F32", "F16", "BF16"):
        return gguf.quantize(draws.normal(0, 0.05, shape).astype("float32"), kind), kind
    blocks = _sound_blocks(kind)
    chosen = draws.integers(len(blocks), size=(*shape[:-1], shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]))
    return blocks[chosen].reshape(*shape[:-1], -1), kind


def tensors_of(kinds, experts=0):
    """Those of a Llama of one layer, or of a Mixtral, whose matrices take the `kinds` in turn."""
    shapes = {"token_embd": (VOCABULARY, WIDTH), "blk.0.attn_q": (WIDTH, WIDTH), "blk.0.attn_output": (WIDTH, WIDTH)}
    shapes |= {f"blk.0.attn_{part}": (WIDTH // 2, WIDTH) for part in "kv"}
    for part in ("gate", "up", "down"):
        shapes[f"blk.0.ffn_{part}{'_exps' * bool(experts)}"] = (experts, WIDTH, WIDTH)[not experts :]
    pairs = enumerate(zip(shapes.items(), itertools.cycle(kinds), strict=False))
    tensors = {name: matrix(kind, *shape, seed=seed) for seed, ((name, shape), kind) in pairs}
    tensors |= {"blk.0.ffn_gate_inp": matrix("F32", experts, WIDTH)} if experts else {}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = numpy.linspace(0.5, 1.5, WIDTH, dtype="float32"), gguf.GGMLQuantizationType.F32
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


@functools.cache
def metadata():
    model = json.loads(byte_level().backend_tokenizer.to_str())["model"]
    sizes = {"block_count": 1, "context_length": 256, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
    vocabulary |= {"tokens": [*model["vocab"]], "merges": [*map(" ".join, model["merges"])]}
    vocabulary["token_type"] = [3] * 3 + [1] * (VOCABULARY - 3)
    return (
        {f"llama.{key}": value for key, value in sizes.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        | {"tokenizer.chat_template": TEMPLATE}
    )


def write(path, tensors=None, changes=None, architecture="llama", **options):
    """`changes` are to the metadata. A key or a tensor of None is left out."""
    writer, tensors = gguf.GGUFWriter(path, architecture, **options), tensors or tensors_of(["Q8_0"])
    if router := tensors.get("blk.0.ffn_gate_inp.weight"):
        changes = {"llama.expert_count": len(router[0]), "llama.expert_used_count": 2} | (changes or {})
    for key, value in (metadata() | (changes or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
