"""The sizes that all tiny models share, and the configs of the core types, written out."""

VOCAB, HIDDEN, TOWER, PATCH, SIDE, MELS, FRAMES = 512, 64, 32, 4, 16, 8, 48
# Ordinary tokens lie below all of these, and `tiny_model` stops `generate` from writing one.
SPECIAL = PLACEHOLDER, VIDEO, START, END = 508, 509, 510, 511
# The other types have more special tokens, which start here.
RESERVED = 480

_TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}


def _text(model_type, **fields):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    return {"model_type": model_type, **_TOKENS, **sizes, **heads, "max_position_embeddings": 512, **fields}


def _tower(model_type, **fields):
    sizes = {"hidden_size": TOWER, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return {"model_type": model_type, **sizes, "image_size": SIDE, "patch_size": PATCH, **fields}


def _vision(tower, text, token="image_token_id", **fields):
    return {"vision_config": tower, "text_config": text, token: PLACEHOLDER, **fields}


def _qwen(text, **tower):
    tokens = {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    text = {"rope_parameters": _MROPE, **text}
    return _vision({"depth": 2, "num_heads": 2, "patch_size": PATCH, **tower}, text, **tokens)


def _stack(side, width=HIDDEN):
    return {"d_model": width, f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}


_INDEX = "image_token_index"
_CLIP, _SIGLIP = _tower("clip_vision_model"), _tower("siglip_vision_model", vision_use_head=False)
_QWEN_TOWER = {"hidden_size": TOWER, "intermediate_size": 48, "out_hidden_size": HIDDEN}
_SEQ2SEQ = {**_TOKENS, **_stack("encoder"), **_stack("decoder"), "decoder_start_token_id": 1}
_SOUND = {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2}

CONFIGS = {
    "llava": _vision(_CLIP, _text("llama"), _INDEX),
    "llava_next": _vision(_CLIP, _text("mistral"), _INDEX, image_grid_pinpoints=[[SIDE, 2 * SIDE]]),
    "idefics3": _vision(_tower("idefics3_vision"), _text("llama")),
    "smolvlm": _vision(_tower("smolvlm_vision"), _text("llama")),
    "gemma3": _vision(
        _SIGLIP,
        _text("gemma3_text", sliding_window=8, layer_types=["sliding_attention", "full_attention"]),
        _INDEX,
        mm_tokens_per_image=4,
        boi_token_index=START,
        eoi_token_index=END,
    ),
    "paligemma": _vision(_SIGLIP, _text("gemma"), _INDEX, vocab_size=VOCAB, hidden_size=HIDDEN, projection_dim=HIDDEN),
    "qwen2_vl": _qwen(_text("qwen2_vl_text"), embed_dim=TOWER, hidden_size=HIDDEN),
    "qwen2_5_vl": _qwen(_text("qwen2_5_vl_text"), **_QWEN_TOWER, window_size=SIDE, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen(_text("qwen3_vl_text"), **_QWEN_TOWER, num_position_embeddings=16, deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(
        _text(
            "qwen3_5_text",
            layer_types=["linear_attention", "full_attention"],
            rope_parameters={**_MROPE, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
            linear_key_head_dim=16,
            linear_value_head_dim=16,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
        ),
        **_QWEN_TOWER,
        num_position_embeddings=16,
    ),
    "mistral3": _vision(_tower("pixtral", image_size=2 * SIDE), _text("mistral"), _INDEX),
    "internvl": _vision(_tower("internvl_vision"), _text("qwen2")),
    "lfm2_vl": _vision(
        _tower("siglip2_vision_model", num_patches=16, vision_use_head=False),
        _text("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=32),
        projector_hidden_size=48,
    ),
    "qwen2_audio": {
        "audio_config": {"model_type": "qwen2_audio_encoder", **_stack("encoder", TOWER), **_SOUND},
        "text_config": _text("qwen2"),
        "audio_token_index": PLACEHOLDER,
    },
    "whisper": {**_SEQ2SEQ, **_SOUND, "max_target_positions": 128, "begin_suppress_tokens": None},
    "t5": {**_TOKENS, "d_model": HIDDEN, "d_kv": 16, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0},
    "bart": {**_SEQ2SEQ, "max_position_embeddings": 128, "forced_eos_token_id": None},
    "marian": {**_SEQ2SEQ, "max_position_embeddings": 128, "forced_eos_token_id": None},
}
CORE_TYPES = tuple(CONFIGS)
