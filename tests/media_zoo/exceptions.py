"""The fields that shrinking by name gets wrong."""

from .core import HIDDEN, MELS, PATCH, PLACEHOLDER, RESERVED, SIDE, START, TOWER, VIDEO, VOCAB


def _mrope(*section, **fields):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section), **fields}}


def _text(fields):
    return {"text_config": fields}


def _vision(**fields):
    return {"vision_config": fields}


def _audio(**fields):
    return {"audio_config": fields}


_CODES = 16  # Entries in the codebook of a model that turns its medium into tokens.
_LETTERS = str.maketrans("0123456789", "ABCDEFGHIJ")
_CHAMELEON_TOKENS = {f"IMGIMG{code}Z".translate(_LETTERS): RESERVED + code for code in range(_CODES)}
_CHAMELEON_TOKENS["<image>"] = PLACEHOLDER
_EMU3_TOKENS = {f"<|visual token {code:06}|>": RESERVED + code for code in range(_CODES)}
_EMU3_TOKENS |= {"<image>": PLACEHOLDER, "<|extra_200|>": VIDEO}
_HALF_MROPE = _mrope(2, 1, 1, partial_rotary_factor=0.5)
_SAM = {"image_size": 2 * SIDE, "window_size": 3}
_START = {"decoder_start_token_id": 1}
_READER = {
    "decoder": {"is_decoder": True, "add_cross_attention": True, "num_hidden_layers": 2},
    "pad_token_id": 0,
    **_START,
}
_GEMMA4_VISION = {
    "hidden_size": TOWER,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": PATCH,
    "pooling_kernel_size": 2,
    "position_embedding_size": 16,
}

# Each row names model types of configs at any depth. Nested dicts are merged into the shrunken sub-configs.
_ROWS = [
    ("cosmos3_edge_text glm_ocr_text paddleocr_vl_text", _mrope(3, 3, 2)),
    ("qwen2_5_omni_text qwen3_omni_moe_text qwen3_vl_text qwen3_vl_moe_text", _mrope(3, 3, 2)),
    ("glm4v_text glm4v_moe_text qwen3_5_text qwen3_5_moe_text qwen4_text qwen4_moe_text qwen4_exp_text", _HALF_MROPE),
    ("hunyuan_vl_text", _mrope(2, 2, 2, 2)),
    ("hy_v4_vl_text", _mrope(2, 1, 1) | {"indexer_types": ["full", "full", "shared", "full"]}),
    ("ernie4_5_vl_moe_text", _mrope(3, 3, 2) | {"moe_intermediate_size": [32, 16]}),
    ("hunyuan_vl_vision hy_v4_vl_vision", {"max_image_size": 2 * SIDE}),
    ("got_ocr2_vision pp_chart2table_vision pp_formulanet_vision sam_vision_model", _SAM),
    ("deepseek_ocr2_sam_vision_model unlimited_ocr_sam_vision_model", _SAM | {"downsample_channels": [16, TOWER]}),
    ("deepseek_ocr2_text", {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}),
    ("pixtral", {"image_size": 2 * SIDE}),
    ("siglip_vision_model", {"vision_use_head": False}),
    ("minicpm_ocr minicpmv4_6 minicpmv4_7", {"insert_layer_id": 0, **_vision(insert_layer_id=0)}),
    ("molmo2_adapter molmo3_adapter", {"vision_feature_layer": [1, 0]}),
    ("molmo2_vision molmo3_vision", {"image_size": [SIDE, SIDE]}),
    ("muse_glimmer muse_spark", {"out_hidden_size": 4 * TOWER}),
    ("muse_spark_audio", {"patch_sizes": [4, 2], "hidden_sizes": [8, 16], "depths": [1, 1]}),
    ("muse_spark_text", {"moe_hidden_size": 32}),
    ("qwen2_5_omni_audio_encoder", {"n_window": 8}),
    ("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": START}),
    ("qwen3_omni_moe", {"enable_audio_output": False}),
    ("qwen3_asr_encoder qwen3_omni_moe_audio_encoder", {"downsample_hidden_size": 8}),
    ("granite_speech granite_speech_plus", {"window_size": 15, "has_lora_adapter": False}),
    ("granite_speech_encoder granite_speech_plus_encoder", {"input_dim": MELS, "context_size": 16}),
    (
        "vibevoice_acoustic_tokenizer_encoder",
        {"num_filters": 4, "downsampling_ratios": [2, 4], "depths": [1, 1, 1], "vae_std": 0.0},
    ),
    ("vision-encoder-decoder encoder-decoder speech-encoder-decoder", _READER),
    ("longt5 pop2piano switch_transformers udop plbart", _START),
    (
        "apertus1p5",
        {
            "image_token_offset": RESERVED,
            "audio_token_offset": RESERVED + _CODES,
            "image_token_id": PLACEHOLDER,
            **_vision(codebook_size=_CODES),
            **_audio(num_filters=2, codebook_size=4, codebook_dim=TOWER),
        },
    ),
    ("aria", {"projector_patch_to_query_dict": {16: 4}}),
    ("blip", _text({"sep_token_id": RESERVED})),
    ("blenderbot", {"encoder_no_repeat_ngram_size": 0}),
    ("chameleon", {"vocabulary_map": _CHAMELEON_TOKENS, "vq_config": {"num_embeddings": _CODES, "resolution": SIDE}}),
    ("emu3", {"vocabulary_map": _EMU3_TOKENS, "vq_config": {"codebook_size": _CODES, "embed_dim": 8}}),
    ("evolla", {"aligner_num_add_layers": 2}),
    (
        "florence_vision",
        {
            "depths": [1, 1],
            "patch_size": [3, 3],
            "patch_stride": [2, 2],
            "patch_padding": [1, 1],
            "patch_prenorm": [False, True],
            "embed_dim": [16, TOWER],
            "num_heads": [2, 2],
            "num_groups": [2, 2],
            "window_size": 4,
            "projection_dim": HIDDEN,
        },
    ),
    ("fsmt", {"num_beams": 1}),
    ("gemma4", {"vision_config": _GEMMA4_VISION, **_text({"use_bidirectional_attention": "vision"})}),
    (
        "gemma4_unified",
        _vision(patch_size=PATCH, pooling_kernel_size=2, mm_embed_dim=TOWER, output_proj_dims=TOWER, mm_posemb_size=16),
    ),
    # Its projector has one head for each 64 channels of the tower.
    (
        "granite4_vision",
        {
            "downsample_rate": "1/2",
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "spatial_target_layers": [2, 3],
            **_vision(hidden_size=64),
        },
    ),
    ("granite_docling_vision", {"scale_factor": 2}),
    ("idefics2_perceiver", {"hidden_size": HIDDEN}),
    ("inkling_audio", {"n_mel_bins": MELS, "mel_vocab_size": 16}),
    (
        "janus",
        {
            **_vision(projection_dim=HIDDEN, num_image_tokens=16),
            "vq_config": {"num_embeddings": _CODES, "projection_dim": HIDDEN, "image_token_embed_dim": HIDDEN},
        },
    ),
    ("kimi_k25", {"projection_hidden_size": TOWER}),
    (
        "kosmos_2_5_vision_model pix2struct_vision_model",
        {"patch_embed_hidden_size": 3 * PATCH**2, "max_num_patches": 32, "seq_len": 32},
    ),
    ("pix2struct_vision_model", {"hidden_size": HIDDEN}),
    (
        "kyutai_speech_to_text",
        {
            "num_codebooks": 2,
            "codebook_vocab_size": _CODES + 1,
            "audio_bos_token_id": _CODES,
            "audio_pad_token_id": VOCAB + 2 * (_CODES + 1),
            "codec_config": {
                "num_filters": 4,
                "upsampling_ratios": [2, 2],
                "codebook_size": _CODES,
                "codebook_dim": 16,
                "vector_quantization_hidden_dimension": 16,
                "num_quantizers": 2,
                "upsample_groups": TOWER,
            },
        },
    ),
    ("led", {"attention_window": 4}),
    (
        "llama4_vision_model",
        {
            "intermediate_size": 4 * TOWER,
            "vision_output_dim": 48,
            "projector_input_dim": 48,
            "projector_output_dim": 48,
        },
    ),
    ("longt5", {"local_radius": 3}),
    (
        "mllama",
        {
            **_vision(num_global_layers=1, intermediate_layers_indices=[0], vision_output_dim=2 * TOWER),
            **_text({"cross_attention_layers": [1, 3]}),
        },
    ),
    ("nemotron_h_omni", {"vision_hidden_size": TOWER, **_vision(max_img_size=2 * SIDE, video_temporal_patch_size=2)}),
    ("nllb-moe", {"encoder_sparse_step": 2, "decoder_sparse_step": 2}),
    ("ovis2", {"visual_indicator_token_ids": list(range(500, 505)), **_vision(hidden_stride=2)}),
    (
        "phi4_multimodal",
        {
            **_vision(crop_size=SIDE),
            **_audio(
                ext_pw_out_channel=TOWER,
                depthwise_separable_out_channel=TOWER,
                nemo_conv_channels=TOWER,
                input_size=MELS,
                audio_token_id=PLACEHOLDER - 1,
            ),
        },
    ),
    (
        "pp_formulanet_vision",
        {
            "post_conv_in_channels": TOWER,
            "post_conv_mid_channels": TOWER,
            "post_conv_out_channels": TOWER,
            "decoder_hidden_size": HIDDEN,
        },
    ),
    ("step3p5", {"share_expert_dim": 32, "num_sliding_attention_heads": 4}),
    ("switch_transformers", {"num_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}),
    ("vipllava", {"vision_feature_layer": [-2, -1]}),
    ("voxtral_encoder", {"intermediate_size": 4 * TOWER}),
    ("moonshine_streaming_encoder", {"sliding_windows": [[16, 4], [16, 0]]}),
    ("wav2vec2 speecht5 omniasr_audio", {"conv_dim": [16, 16], "conv_stride": [4, 2], "conv_kernel": [8, 3]}),
    ("canary", {"encoder_config": {"hidden_size": HIDDEN}}),
    ("cohere_asr_v2_alignment_head", {"word_timestamp_layer": 0, "word_boundary_layer": 1}),
    ("dots3_note_vision_encoder", {"num_local_experts": 4, "adapter_in_dim": TOWER, "adapter_out_dim": HIDDEN}),
    (
        "dots3_note_audio_encoder",
        {"adapter_input_size": TOWER, "adapter_output_size": HIDDEN, "downsample_hidden_size": 8},
    ),
    (
        "fun_asr_nano",
        {
            "adaptor_config": {"hidden_size": HIDDEN, "intermediate_size": HIDDEN // 4},
            **_audio(num_timestamp_prediction_layers=1),
        },
    ),
    ("glm5_next_text", {"qk_rope_head_dim": 0, "index_kpool": 2}),
    ("molmo3", {"point_query_dims": [32, 32, 32], "subpatch_hidden_size": 32, "patch_position_embedding_size": 32}),
    ("moonshine_streaming", {"num_key_value_heads": 4}),
    ("nemotron3_diarization", {"head_config": {"audio_hidden_size": TOWER}}),
    ("qwen3_asr", {"eos_token_id": []}),  # The field refuses None.
    ("unlimited_ocr_text", {"num_key_value_heads": 4}),
    # Their caches obey a window that their masks ignore, so it must be absent or out of reach.
    ("kyutai_speech_to_text", {"sliding_window": 512}),
    ("qwen3_omni_moe_text", {"sliding_window": None}),
]


def exceptions(model_type):
    return {name: value for types, fields in _ROWS if model_type in types.split() for name, value in fields.items()}
