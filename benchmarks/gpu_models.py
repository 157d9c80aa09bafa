"""The shapes on which GPU figures are taken. Their weights are random, so nothing is downloaded."""

from typing import Any

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}

CONFIGS: dict[str, dict] = {
    "llama-3.2-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-3.1-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "granite-3.1-3b-a800m": {
        "model_type": "granitemoe",
        "vocab_size": 49155,
        "hidden_size": 1536,
        "intermediate_size": 512,
        "num_hidden_layers": 32,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "num_local_experts": 40,
        "num_experts_per_tok": 8,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
    # Jamba's pattern of layers, at half its width and half its depth.
    "jamba-6.6b": {
        "model_type": "jamba",
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "mamba_expand": 2,
        "mamba_d_state": 16,
        "mamba_dt_rank": 128,
        "max_position_embeddings": 262144,
    },
}

_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def config_of(name: str, tiny: bool = False) -> Any:
    """With no end token, so that every engine generates the lengths that it is asked for."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**CONFIGS[name] | (_TINY if tiny else {}), eos_token_id=None, pad_token_id=0)
