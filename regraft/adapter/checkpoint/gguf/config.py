"""A transformers config from a GGUF file.

transformers' tables rename the sizes. They pass over much else without a word, such as rope scaling, biases and the
sizes of experts, so a function for each architecture adds the rest. What no file states is as llama.cpp takes it.
"""

import re
from collections.abc import Callable
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.integrations import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import get_gguf_config

from regraft.adapter.checkpoint.gguf.reader import GgufFile
from regraft.adapter.checkpoint.gguf.rope import THETA, rope_parameters
from regraft.adapter.checkpoint.gguf.settings import Settings
from regraft.errors import CheckpointError, UnsupportedModelError

Fields = dict[str, Any]
_SLIDING, _FULL = "sliding_attention", "full_attention"
_OPTIONAL = re.compile(r"rope|vocab_size|head_count_kv|key_length|sliding_window|gating_func")
_RMS_EPSILON = "attention.layer_norm_rms_epsilon"


def _renamed(s: Settings, table: str, model_type: str | None = None) -> Fields:
    """The fields of one of transformers' tables that a file must have, lest a class's default take their place."""
    names = {key: name for key, name in GGUF_CONFIG_MAPPING[table].items() if name and not _OPTIONAL.search(key)}
    fields = {name: s[key] for key, name in names.items()}
    return {"model_type": model_type or table, **GGUF_CONFIG_DEFAULTS_MAPPING.get(table, {}), **fields}


def _head_dim(s: Settings) -> int:
    size = s.get("attention.key_length") or s["embedding_length"] // s["attention.head_count"]
    s.expect("attention.value_length", size)
    return size


def _decoder(s: Settings, table: str, model_type: str | None = None, partial_rope: bool = False) -> Fields:
    return _renamed(s, table, model_type) | {
        "num_key_value_heads": s.get("attention.head_count_kv", s["attention.head_count"]),
        "head_dim": _head_dim(s),
        "rope_parameters": rope_parameters(s, _head_dim(s), partial_rope),
    }


def _biases(s: Settings) -> Fields:
    return {"attention_bias": s.has("attn_output.bias"), "mlp_bias": s.has("ffn_down.bias")}


def _experts(s: Settings, count: str = "num_local_experts") -> Fields:
    return {count: s["expert_count"], "num_experts_per_tok": s["expert_used_count"]}


def _expert_width(s: Settings, tensor: str = "exps", key: str = "expert_feed_forward_length") -> int:
    """Early files leave it to the tensors."""
    widths = (each.shape[-1] for name, each in s.file.tensors.items() if name.endswith(f"ffn_down_{tensor}.weight"))
    return s.get(key) or next(widths, None) or s[key]


def _windows(s: Settings, period: int) -> Fields:
    """Every `period`-th layer sees all keys, unless the file lists its layers."""
    pattern, window = s.get("attention.sliding_window_pattern", period), s.get("attention.sliding_window")
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(s["block_count"])]
    kinds = [_SLIDING if window and slides else _FULL for slides in pattern]
    return {"layer_types": kinds, "sliding_window": window or s["context_length"]}


def _llama(s: Settings) -> Fields:
    window = s.get("attention.sliding_window") or None
    if s.get("expert_count"):
        return _decoder(s, "llama", "mixtral") | _experts(s) | {"sliding_window": window}
    return _decoder(s, "mistral") | {"sliding_window": window} if window else _decoder(s, "llama") | _biases(s)


def _granite(s: Settings) -> Fields:
    s.expect("rope.scaling.finetuned", True)  # False stands for a model without rope
    fields = _decoder(s, "llama", "granite") | _biases(s)
    fields["attention_multiplier"] = s.get("attention.scale") or fields["head_dim"] ** -0.5
    scales = {"embedding_multiplier": "embedding", "residual_multiplier": "residual", "logits_scaling": "logit"}
    fields |= {name: s.get(f"{key}_scale") or 1.0 for name, key in scales.items()}
    if s.get("expert_count"):
        fields |= {"model_type": "granitemoe", **_experts(s)}
        if shared := s.get("expert_shared_feed_forward_length"):
            fields |= {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return fields


def _qwen3(s: Settings, table: str = "qwen3") -> Fields:
    return _decoder(s, table) | {"attention_bias": s.has("attn_output.bias")}


def _qwen2_moe(s: Settings) -> Fields:
    return _decoder(s, "qwen2_moe") | {
        "moe_intermediate_size": _expert_width(s),
        "shared_expert_intermediate_size": _expert_width(s, "shexp", "expert_shared_feed_forward_length"),
        "qkv_bias": s.has("attn_q.bias") or s.has("attn_qkv.bias"),
    }


class _Watched(dict):
    """Metadata for transformers' own functions, which marks the settings that they read."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.file.metadata | {"tokenizer.ggml.tokens": 0})
        self._settings, self._prefix = settings, f"{settings.architecture}."

    def __getitem__(self, key: str) -> Any:
        return self._settings[key.removeprefix(self._prefix)] if key.startswith(self._prefix) else self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._settings.get(key.removeprefix(self._prefix))
        return super().get(key, default)


def _qwen35(s: Settings) -> Fields:
    fields = get_gguf_config(_Watched(s), tuple(s.file.tensors))
    fields["rope_parameters"] |= rope_parameters(s, _head_dim(s), may_be_partial=True)
    if recurrent := s.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if each else _FULL for each in recurrent]
        fields["layer_types"] = kinds[: fields["num_hidden_layers"]]
    # The blocks after the model's own only draft tokens.
    _drop(s, range(fields["num_hidden_layers"], s["block_count"]), ".*")
    return fields | {"attention_bias": s.has("attn_output.bias")}


def _lfm2(s: Settings) -> Fields:
    fields = get_gguf_config(_Watched(s), tuple(s.file.tensors))
    s.expect("attention.key_length", fields["hidden_size"] // fields["num_attention_heads"])
    return fields | {"rope_parameters": rope_parameters(s, _head_dim(s))}


def _drop(s: Settings, layers: range, tensors: str) -> None:
    for name in list(s.file.tensors):
        if (match := re.fullmatch(rf"blk\.(\d+)\.(?:{tensors})", name)) and int(match[1]) in layers:
            del s.file.tensors[name]


def _gemma2(s: Settings, table: str = "gemma2", period: int = 2, layers_of_27b: int = 46) -> Fields:
    fields = _decoder(s, table) | _windows(s, period)
    # No file has the scale of the queries. The 27B models take it from their width, and the others from a head's.
    by_width = s["embedding_length"] // s["attention.head_count"]
    fields["query_pre_attn_scalar"] = by_width if s["block_count"] == layers_of_27b else fields["head_dim"]
    fields["final_logit_softcapping"] = s.get("final_logit_softcapping") or None
    if table == "gemma2":
        fields["attn_logit_softcapping"] = s.get("attn_logit_softcapping") or None
    return fields


def _local_rope(s: Settings) -> Fields:
    return {"rope_type": "default", "rope_theta": s.get("rope.freq_base_swa", THETA)}


def _gemma3(s: Settings) -> Fields:
    fields = _gemma2(s, "gemma3", period=6, layers_of_27b=62)
    ropes = {_FULL: fields["rope_parameters"], _SLIDING: _local_rope(s)}
    return fields | {"model_type": "gemma3_text", "rope_parameters": ropes}


def _gemma4(s: Settings) -> Fields:
    fields = _renamed(s, "gemma4", "gemma4_text") | _windows(s, 6)
    layers, shared, head_dim = s["block_count"], s.get("attention.shared_kv_layers", 0), s["attention.key_length_swa"]
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        s.expect(key, head_dim)
    divisors = s.take_vector("rope_freqs.weight")  # 1 for a frequency that turns, and 1e30 for one that does not
    if divisors is None or not divisors.equal(divisors.sort().values) or ((divisors != 1) & (divisors < 1e29)).any():
        raise s.file.unsupported("rope_freqs.weight unlike Gemma 4's")
    share = {"rope_type": "proportional", "partial_rotary_factor": int((divisors == 1).sum()) / len(divisors)}
    s.expect("rope.scaling.type", "none")
    kv_heads = dict(zip(fields["layer_types"], s.per_layer("attention.head_count_kv"), strict=True))
    own = {"head_dim": _head_dim(s), "num_key_value_heads": kv_heads[_FULL]}
    full = [layer for layer, kind in enumerate(fields["layer_types"]) if kind == _FULL]
    widths, tensors = s.per_layer("feed_forward_length"), s.file.tensors
    if s.get("expert_count"):
        fields |= {"enable_moe_block": True, "num_experts": s["expert_count"], "top_k_experts": s["expert_used_count"]}
        fields["moe_intermediate_size"] = _expert_width(s)
    if table := tensors.get("per_layer_token_embd.weight"):
        fields["vocab_size_per_layer_input"] = table.shape[0]
    _drop(s, range(layers - shared, layers), r"attn_(k|v|k_norm)\.weight")  # these layers read an earlier one's keys
    return fields | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": head_dim,
        "num_key_value_heads": kv_heads.get(_SLIDING, kv_heads[_FULL]),
        "per_layer_config": dict.fromkeys(full, own),
        "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in tensors and f"blk.{full[0]}.attn_k.weight" in tensors,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": s.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": s.get("final_logit_softcapping") or None,
        "rope_parameters": {_FULL: rope_parameters(s, _head_dim(s)) | share, _SLIDING: _local_rope(s)},
    }


def _phi3(s: Settings) -> Fields:
    return _decoder(s, "phi3", partial_rope=True) | {
        "original_max_position_embeddings": s.get("rope.scaling.original_context_length", s["context_length"]),
        "sliding_window": s.get("attention.sliding_window") or None,
    }


def _gpt_oss(s: Settings) -> Fields:
    fields = _decoder(s, "gpt_oss") | _windows(s, 2)
    return fields | {"intermediate_size": _expert_width(s), "attention_bias": s.has("attn_output.bias")}


def _minimax_m2(s: Settings) -> Fields:
    s.expect("expert_gating_func", 2)  # sigmoid, whatever the config says
    fields = _decoder(s, "minimax_m2", partial_rope=True)
    return fields | {"intermediate_size": _expert_width(s)}


def _stablelm(s: Settings) -> Fields:
    s.get("use_parallel_residual")  # the converter writes True where a config lacks it, so the norms decide
    parallel = {"use_parallel_residual": not s.has("ffn_norm.weight")}
    return _decoder(s, "stablelm", partial_rope=True) | parallel | {"use_qkv_bias": s.has("attn_q.bias")}


def _starcoder2(s: Settings) -> Fields:
    window = {"sliding_window": s.get("attention.sliding_window", 4096) or None}  # no file has the published models'
    return _decoder(s, "starcoder2") | window | {"use_bias": s.has("attn_output.bias")}


def _nemotron(s: Settings) -> Fields:
    s.expect("attention.layer_norm_epsilon", s[_RMS_EPSILON])
    return _decoder(s, "nemotron", partial_rope=True) | _biases(s)


def _falcon(s: Settings) -> Fields:
    s.expect("tensor_data_layout", "jploski")
    s.expect("attention.key_length", s["embedding_length"] // s["attention.head_count"])
    kv_heads, two_norms = s.get("attention.head_count_kv", 1), s.has("attn_norm_2.weight")
    return {
        "model_type": "falcon",
        "max_position_embeddings": s["context_length"],
        "num_hidden_layers": s["block_count"],
        "hidden_size": s["embedding_length"],
        "ffn_hidden_size": s["feed_forward_length"],
        "num_attention_heads": s["attention.head_count"],
        "num_kv_heads": kv_heads,
        "layer_norm_epsilon": s["attention.layer_norm_epsilon"],
        "new_decoder_architecture": two_norms or kv_heads > 1,
        "num_ln_in_parallel_attn": 1 + two_norms,
        "bias": s.has("attn_output.bias"),
        "rope_parameters": rope_parameters(s, _head_dim(s)),
    }


def _bloom(s: Settings) -> Fields:
    s.get("context_length")  # the converter's guess; ALiBi has no limit
    s.expect("feed_forward_length", 4 * s["embedding_length"])
    s.expect("attention.head_count_kv", s["attention.head_count"])
    return _renamed(s, "bloom")


def _gpt2(s: Settings) -> Fields:
    fields = _renamed(s, "gpt2")
    return fields | {"n_positions": fields.pop("n_ctx"), "n_inner": fields.pop("feed_forward_length")}


def _mamba(s: Settings) -> Fields:
    fields = _renamed(s, "mamba", "falcon_mamba" if s.get("ssm.dt_b_c_rms") else "mamba")
    fields |= {"use_bias": s.has("ssm_in.bias"), "use_conv_bias": s.has("ssm_conv1d.bias")}
    return fields | {"expand": fields.pop("intermediate_size") // fields["hidden_size"]}


def _t5(s: Settings) -> Fields:
    s.expect(_RMS_EPSILON, s["attention.layer_norm_epsilon"])
    is_gated, is_umt5 = s.has("ffn_gate.weight"), "enc.blk.1.attn_rel_b.weight" in s.file.tensors
    return _renamed(s, "umt5" if is_umt5 else "t5") | {
        "d_kv": _head_dim(s),
        "num_decoder_layers": s.get("decoder_block_count", s["block_count"]),
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "tie_word_embeddings": not is_gated,  # to transformers, whether the decoder's output is scaled
    }


ARCHITECTURES: dict[str, Callable[[Settings], Fields]] = {
    "bloom": _bloom,
    "falcon": _falcon,
    "gemma": lambda s: _decoder(s, "gemma2", "gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mamba": _mamba,
    "minimax-m2": _minimax_m2,
    "nemotron": _nemotron,
    "phi3": _phi3,
    "qwen2": lambda s: _decoder(s, "qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3moe": lambda s: _qwen3(s, "qwen3_moe") | {"moe_intermediate_size": _expert_width(s)},
    "stablelm": _stablelm,
    "starcoder2": _starcoder2,
    "t5": _t5,
}


def read_config(file: GgufFile) -> PreTrainedConfig:
    """Takes the tensors that only hold settings out of `file`. A setting with no place in the config is refused."""
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedModelError(f"{file.path} is a file of the type {kind!r}, and not a language model.")
    if (architecture := file.metadata.get("general.architecture")) not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{file.path} has the architecture {architecture!r}. regraft reads GGUF files of "
            f"{', '.join(ARCHITECTURES)}. Load the checkpoint that it was converted from."
        )
    if (table := file.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{file.path} lacks token_embd.weight. Download or convert it again.")
    s = Settings(file)
    if s["block_count"] > len(file.tensors):
        raise ValueError(f"it has {len(file.tensors)} tensors for {s['block_count']} layers")
    fields = ARCHITECTURES[architecture](s)
    s.expect("vocab_size", table.shape[0])
    s.expect("attention.causal", True)
    s.expect("pooling_type", 0, 1, 2, 3)  # for `embed`, which takes its pooling from the caller
    s.require_all_read()
    fields = {"tie_word_embeddings": "output.weight" not in file.tensors, **fields, "vocab_size": table.shape[0]}
    for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = file.metadata.get(f"tokenizer.ggml.{key}_token_id")
        fields[f"{name}_token_id"] = token if token is not None and 0 <= token < table.shape[0] else None
        if name == "eos" and token is not None and token >= table.shape[0]:
            raise ValueError(f"its EOS token {token} is outside its vocabulary")
    return CONFIG_MAPPING[fields.pop("model_type")](**fields)
