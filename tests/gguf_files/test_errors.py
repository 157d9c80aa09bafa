"""A file that cannot give the right model gets an error that names the cause."""

import random
import struct

import gguf
import numpy
import pytest

import regraft
from regraft import CheckpointError, UnsupportedModelError
from tests.gguf_files.writing import WIDTH, load, matrix, tensors_of, write

QUERIES = "blk.0.attn_q.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"llama.attention.scale": 0.5}, UnsupportedModelError, r"llama\.attention\.scale = 0\.5"),
        ({"llama.attention.causal": False}, UnsupportedModelError, "causal = False"),
        ({"llama.rope.dimension_count": 32}, UnsupportedModelError, "dimension_count = 32"),
        ({"llama.rope.scaling.type": "new"}, UnsupportedModelError, "type = 'new'"),
        ({"llama.rope.scaling.attn_factor": 1.5}, UnsupportedModelError, "attn_factor = 1.5"),
        ({"llama.attention.value_length": 32}, UnsupportedModelError, "value_length = 32"),
        ({"general.type": "mmproj"}, UnsupportedModelError, "'mmproj', and not a language model"),
        ({"general.quantization_version": 1}, UnsupportedModelError, "quantization_version 1"),
        ({"tokenizer.ggml.pre": "new"}, UnsupportedModelError, "pre-tokenizer 'new'"),
        ({"tokenizer.ggml.model": "rwkv"}, UnsupportedModelError, "tokenizer of the kind 'rwkv'"),
        ({"tokenizer.ggml.tokens": None}, CheckpointError, "tokens"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, CheckpointError, "lacks llama.attention.layer_norm_rms"),
        ({"llama.attention.head_count": 0}, CheckpointError, "Cannot read"),
        ({"llama.attention.head_count_kv": 4}, CheckpointError, r"attn_k.weight .* shape \[128, 256\].*\[256, 256\]"),
        ({"llama.rope.freq_base": 0.0}, CheckpointError, "freq_base = 0"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, CheckpointError, "epsilon = nan"),
        ({"tokenizer.ggml.eos_token_id": 999}, CheckpointError, "EOS token 999"),
        ({"llama.block_count": 2}, CheckpointError, "lacks blk.1.attn_k.weight"),
        ({"llama.block_count": 2**30}, CheckpointError, "1073741824 layers"),
    ],
)
def test_settings(path, changes, error, message):
    with pytest.raises(error, match=message) as raised:
        load(write(path, changes=changes))
    assert str(path) in str(raised.value)


def test_an_unknown_architecture(path):
    with pytest.raises(UnsupportedModelError, match=r"architecture 'bert'\. regraft reads GGUF files of bloom, "):
        regraft.load(write(path, architecture="bert"))


def test_tensors(path):
    blocks, kind = matrix("Q8_0", WIDTH, WIDTH)
    blocks[3, :2] = 0xFF
    for changes, error, message in [
        ({QUERIES: None}, CheckpointError, f"lacks {QUERIES}"),
        ({"token_embd.weight": None}, CheckpointError, "lacks token_embd.weight"),
        ({"blk.0.attn_q.scale": matrix("F32", 1)}, CheckpointError, "no place for the tensors blk.0.attn_q.scale"),
        ({"blk.0.attn_q.bias": matrix("F32", WIDTH)}, CheckpointError, "blk.0.attn_[qk].bias"),
        ({"rope_freqs.weight": matrix("F32", 5)}, CheckpointError, "rope factors are not 32 positive numbers"),
        ({QUERIES: (blocks, kind)}, CheckpointError, f"{QUERIES} .* is damaged"),
        ({QUERIES: (numpy.zeros((WIDTH, WIDTH), "int8"), None)}, UnsupportedModelError, f"{QUERIES} in the type I8"),
    ]:
        with pytest.raises(error, match=message):
            load(write(path, tensors_of(["Q8_0"]) | changes))


def test_headers(path):
    whole = write(path).read_bytes()
    type_at = whole.index(QUERIES.encode()) + len(QUERIES) + 4 + 2 * 8
    for at, data, error, message in [
        (0, b"<htm", CheckpointError, "does not start as a GGUF file"),
        (4, struct.pack("<I", 4), UnsupportedModelError, "GGUF version 4"),
        (4, struct.pack(">I", 3), UnsupportedModelError, "big-endian"),
        (24, struct.pack("<Q", 2**60), CheckpointError, "ends inside its header"),
        (type_at, struct.pack("<I", 99), UnsupportedModelError, f"{QUERIES} in the type 99"),
        (type_at, struct.pack("<I", gguf.GGMLQuantizationType.Q4_0), CheckpointError, "offset of blk.0.attn_output"),
    ]:
        path.write_bytes(whole[:at] + data + whole[at + len(data) :])
        with pytest.raises(error, match=message):
            load(path)


def test_a_file_that_is_cut_anywhere(path):
    whole, draws = write(path).read_bytes(), random.Random(0)
    for size in (0, 3, 20, *draws.sample(range(6000), 20), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=f"Cannot read {path}"):
            load(path)


def test_parts_of_a_split_file(tmp_path):
    write(tmp_path / "model.gguf", split_max_tensors=6)
    first, second = sorted(tmp_path.iterdir())
    assert load(second)[1] is not None
    with pytest.raises(CheckpointError, match="is part 1 of 2, which its name does not say"):
        load(first.rename(tmp_path / "other.gguf"))
    with pytest.raises(CheckpointError, match=f"Found no {first.name}"):
        load(second)


def test_names(path):
    folder = write(path).parent
    for source, file, error, message in [
        (folder, None, CheckpointError, "name it with gguf_file; the folder has model.gguf"),
        (folder, "other.gguf", CheckpointError, "Found no other.gguf .* the folder has model.gguf"),
        (folder / "other.gguf", None, CheckpointError, "There is no file .*other.gguf"),
        (path, "model.gguf", CheckpointError, "Leave gguf_file out"),
        (folder, True, TypeError, "gguf_file must be the name of a file"),
    ]:
        with pytest.raises(error, match=message):
            regraft.load(source, gguf_file=file)
