"""The models on which figures are taken."""

from pathlib import Path

CACHE = Path.home() / ".cache" / "race"
RACE_MODELS = ("dense", "moe", "jamba")
# Files from llama.cpp's quantiser, each with the model that it was made of and its type.
GGUF_MODELS = {f"{model}-{kind}": (model, kind) for model in ("dense", "moe") for kind in ("Q4_K_M", "Q8_0")}

CHECKPOINTS = {
    "dense": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "gpt2": "openai-community/gpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}

# Random weights with the tokenizer of "dense", whose vocabulary they take unless they name a larger one.
RANDOM_CONFIGS = {
    "jamba": {
        "model_type": "jamba",
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_experts": 8,
        "max_position_embeddings": 16384,
    },
    "mamba2": {
        "model_type": "granitemoehybrid",
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_hidden_layers": 32,
        "layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "attention_multiplier": 0.125,
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": True,
    },
    "gated-delta": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 12,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 3,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    },
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
    },
}


def model_path(name: str) -> str:
    """A local folder with the model, which is downloaded or written on first use. For a GGUF file, its source."""
    # Imports are local: a worker's cold start must count only those that its engine makes.
    from huggingface_hub import snapshot_download

    name = GGUF_MODELS[name][0] if name in GGUF_MODELS else name
    if name in CHECKPOINTS:
        files = ["*.json", "model*.safetensors", "*.txt"]
        return snapshot_download(CHECKPOINTS[name], allow_patterns=files, ignore_patterns=["onnx/*"])
    folder = CACHE / name
    if not (folder / "tokenizer.json").exists():
        _write_random(RANDOM_CONFIGS[name], folder)
    return str(folder)


def gguf_path(name: str) -> Path:
    return CACHE / f"{name}.gguf"


def openvino_path(name: str, weights: str) -> Path:
    return CACHE / f"ov-{name}-{weights}"


def _write_random(fields: dict, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_path("dense"))
    config = AutoConfig.for_model(**{"vocab_size": len(tokenizer)} | fields)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
