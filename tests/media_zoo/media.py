"""One image, sound or video for each model type."""

import torch
from torch.nn.functional import pad

from .core import END, FRAMES, MELS, PATCH, SIDE, START, VIDEO

ROWS, COLUMNS = 4, 6  # Patches, for the towers that take any shape.
PATCHES, HEIGHT, WIDTH = ROWS * COLUMNS, ROWS * PATCH, COLUMNS * PATCH
SAMPLES = 3200

_FAMILIES = {
    "square": {
        16: "llava paligemma chameleon deepseek_vl deepseek_vl_hybrid janus vipllava",
        4: """gemma3 internvl aya_vision blip-2 cohere2_vision instructblip kosmos-2 llama4 ovis2
            qianfan_ocr shieldgemma2 t5gemma2 aria""",
        17: "florence2",
        1: "step3p7",
        0: "blip git udop vision-encoder-decoder",
    },
    "large square": {4: "got_ocr2 pp_chart2table", 145: "deepseek_ocr2", 7: "unlimited_ocr", 0: "pp_formulanet"},
    # A thumbnail, two tiles side by side, and a newline after each of their rows.
    "tiles": {52: "llava_next llava_next_video llava_onevision", 14: "granite4_vision"},
    "masked tile": {4: "idefics2 idefics3 smolvlm"},
    "oblong": {6: "mistral3 lighton_ocr mistral_large4", 24: "apertus1p5", 28: "emu3"},
    "two-frame patches": {
        6: """qwen2_vl qwen2_5_vl qwen3_vl qwen3_5 cohere_compass cosmos3_omni exaone4_5 glm46v glm4v glm4v_moe
            glm5_next glm_ocr glmga hyperclovax_vision_v2 lfm3_vl minimax_m3_vl muse_glimmer muse_spark
            qwen2_5_omni_thinker qwen3_5_moe qwen3_omni_moe qwen3_omni_moe_thinker qwen3_vl_moe qwen4 qwen4_exp
            qwen4_moe"""
    },
    "patches": {
        6: "cosmos3_edge dots3_note ernie4_5_vl_moe llava_onevision1_5 ovis2_5 video_llama_3",
        8: "hy_v4_vl",
        10: "hunyuan_vl",
    },
    "square patches": {6: "kimi_k25 paddleocr_vl"},
    "merged patches": {24: "inkling2 inkling2_loop"},
    "strip": {2: "minicpmv4_6 minicpmv4_7", 8: "minicpm_ocr"},
    "crops": {8: "molmo2 molmo3"},
    "numbered patches": {0: "pix2struct", 4: "kosmos-2.5"},
    "spectrogram": {0: "whisper", 6: "voxtral"},
    "masked spectrogram": {12: "audioflamingo3 musicflamingo", 6: "glmasr moss_transcribe_diarize"},
    "frames": {
        0: "canary cohere_asr cohere_asr_v2 seamless_m4t seamless_m4t_v2 speech_to_text",
        12: "granite_speech granite_speech_plus",
    },
    "waveform": {0: "moonshine moonshine_streaming speech-encoder-decoder speecht5"},
}  # fmt: skip
# Each type's family, and how many placeholder tokens its medium takes.
_MEDIA = {
    name: (family, count)
    for family, counts in _FAMILIES.items()
    for count, names in counts.items()
    for name in names.split()
}


def _ones(*shape, dtype=torch.long):
    return torch.ones(shape, dtype=dtype)


def _coordinates(rows, columns):
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns))


def _family(family, noise):
    grid = {"image_grid_thw": torch.tensor([[1, ROWS, COLUMNS]])}
    match family:
        case "square":
            return {"pixel_values": noise(1, 3, SIDE, SIDE)}
        case "large square":
            return {"pixel_values": noise(1, 3, 2 * SIDE, 2 * SIDE)}
        case "tiles":
            return {"pixel_values": noise(1, 3, 3, SIDE, SIDE), "image_sizes": torch.tensor([[SIDE, 2 * SIDE]])}
        case "masked tile":
            mask = _ones(1, 1, SIDE, SIDE, dtype=torch.bool)
            return {"pixel_values": noise(1, 1, 3, SIDE, SIDE), "pixel_attention_mask": mask}
        case "oblong":
            return {"pixel_values": noise(1, 3, HEIGHT, WIDTH), "image_sizes": torch.tensor([[HEIGHT, WIDTH]])}
        case "two-frame patches":
            return {"pixel_values": noise(PATCHES, 2 * 3 * PATCH**2), **grid}
        case "patches":
            return {"pixel_values": noise(PATCHES, 3 * PATCH**2), **grid}
        case "square patches":
            return {"pixel_values": noise(PATCHES, 3, PATCH, PATCH), **grid}
        case "merged patches":
            return {"pixel_values": noise(PATCHES, 2 * PATCH, 2 * PATCH, 3), **grid}
        case "strip":
            return {"pixel_values": noise(1, 3, PATCH, 32 * PATCH), "target_sizes": torch.tensor([[4, 8]])}
        case "crops":  # A thumbnail and one crop, each pooled to two tokens by two.
            return {
                "pixel_values": noise(2, 16, 3 * PATCH**2),
                "image_token_pooling": torch.arange(32).view(4, 2, 2, 2).transpose(1, 2).reshape(8, 4),
                "image_grids": torch.tensor([[2, 2, 2, 2]]),
                "image_num_crops": torch.tensor([2]),
            }
        case "numbered patches":
            patches = torch.cat([_coordinates(ROWS, COLUMNS) + 1, noise(PATCHES, 3 * PATCH**2)], 1)
            return {"flattened_patches": patches[None]}
        case "spectrogram":
            return {"input_features": noise(1, MELS, FRAMES)}
        case "masked spectrogram":
            return {"input_features": noise(1, MELS, FRAMES), "input_features_mask": _ones(1, FRAMES)}
        case "frames":
            return {"input_features": noise(1, FRAMES, MELS)}
        case "waveform":
            return {"input_values": noise(1, SAMPLES)}
    raise KeyError(family)


def _extras(model_type, noise):
    """Return what a type's processor gives beside the tensors of its family."""
    match model_type:
        case "deepseek_vl_hybrid":
            return {"high_res_pixel_values": noise(1, 3, 2 * SIDE, 2 * SIDE)}
        case "instructblip" | "instructblipvideo":
            return {"qformer_input_ids": torch.tensor([[1, 41, 305]]), "qformer_attention_mask": _ones(1, 3)}
        case "video_llama_3":
            return {"image_merge_sizes": torch.tensor([2])}
        case "molmo3":  # Each patch's time, row and column.
            return {"image_position_ids": pad(_coordinates(4, 4), (1, 0)).repeat(2, 1, 1)}
        case "pix2struct":
            return {"attention_mask": _ones(1, PATCHES)}
        case "canary" | "cohere_asr" | "cohere_asr_v2":  # The decoder's prompt names the language and the task.
            return {"attention_mask": _ones(1, FRAMES), "decoder_input_ids": torch.tensor([[1, 17, 230]])}
        case "seamless_m4t" | "seamless_m4t_v2" | "speech_to_text":
            return {"attention_mask": _ones(1, FRAMES)}
    return {}


def medium(model_type, config, generator):
    """Return how many placeholder tokens one image or sound takes, and its tensors. A source text has no tensors."""

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    if model_type in _MEDIA:
        family, count = _MEDIA[model_type]
        return count, _family(family, noise) | _extras(model_type, noise)
    match model_type:
        case "instructblipvideo":
            return 16, {"pixel_values": noise(1, 4, 3, SIDE, SIDE)} | _extras(model_type, noise)
        case "lfm2_vl":
            return PATCHES // 4, {
                "pixel_values": noise(1, PATCHES, 3 * PATCH**2),
                "spatial_shapes": torch.tensor([[ROWS, COLUMNS]]),
                "pixel_attention_mask": _ones(1, PATCHES),
            }
        case "evolla":
            protein = torch.randint(5, 400, (1, 13), generator=generator)
            return 0, {"protein_input_ids": protein, "protein_attention_mask": _ones(1, 13)}
        case "fuyu":
            return 6, {"image_patches": noise(1, 6, 3 * PATCH**2)}
        case "gemma4":
            positions = _coordinates(ROWS, COLUMNS).flip(1)[None]
            return 6, {"pixel_values": noise(1, PATCHES, 3 * PATCH**2), "image_position_ids": positions}
        case "gemma4_unified":
            return 6, {
                "pixel_values": noise(1, 6, 12 * PATCH**2),
                "image_position_ids": _coordinates(2, 3).flip(1)[None],
            }
        case "granite_docling":
            return 4, {
                "pixel_values": noise(1, 1, 3, SIDE, SIDE),
                "pixel_attention_mask": _ones(1, 1, dtype=torch.bool),
            }
        case "idefics":
            return 1, {"pixel_values": noise(1, 1, 3, SIDE, SIDE)}
        case "inkling_mm_model":
            return 6, {"pixel_values": noise(6, 2, PATCH, PATCH, 3)}
        case "mllama":  # One tile of the four that an image may have.
            return 1, {
                "pixel_values": noise(1, 1, 4, 3, SIDE, SIDE),
                "aspect_ratio_ids": _ones(1, 1),
                "aspect_ratio_mask": torch.tensor([[[1, 0, 0, 0]]]),
            }
        case "nemotron_h_omni":
            return 6, {"pixel_values": noise(PATCHES, 3 * PATCH**2), "image_grid_hw": torch.tensor([[ROWS, COLUMNS]])}
        case "phi4_multimodal":  # A thumbnail and one crop, with a newline after each row and a separator.
            return 13, {
                "image_pixel_values": noise(1, 2, 3, SIDE, SIDE),
                "image_sizes": torch.tensor([[SIDE, SIDE]]),
                "image_attention_mask": _ones(1, 2, 4, 4),
            }
        case "video_llava":
            return 16, {"pixel_values_images": noise(1, 3, SIDE, SIDE)}
        case "qwen2_audio":
            return FRAMES // 4, {"input_features": noise(1, MELS, FRAMES), "feature_attention_mask": _ones(1, FRAMES)}
        case "qwen3_asr":  # Whole chunks of 100 frames.
            return 13, {"input_features": noise(1, MELS, 100), "input_features_mask": _ones(1, 100)}
        case "fun_asr_nano":
            return 12, {"input_features": noise(1, 12, 7 * MELS), "input_features_mask": _ones(1, 12)}
        case "nemo_speechlm":
            return 6, {"input_features": noise(1, FRAMES, MELS), "input_features_mask": _ones(1, FRAMES)}
        case "omniasr":
            return 11, {"input_values": noise(1, 1, 96), "padding_mask": _ones(1, 96)}
        case "vibevoice_asr":
            return 12, {"input_values": noise(1, 1, 96), "padding_mask": _ones(1, 96)}
        case "pop2piano":
            return 0, {"input_features": noise(1, 13, config.d_model)}
        case "voxtral_realtime":  # Eight frames go with each token, written or given, so this lasts for 96 tokens.
            return 0, {"input_features": noise(1, MELS, 8 * 96)}
        case "kyutai_speech_to_text":  # One frame goes with each token.
            return 0, {"input_values": noise(1, 1, 96 * config.codec_config.frame_size)}
    return 0, {}


_FRAME_TOKENS = {"llava_onevision": 3 * 4 + 1, "llava_next_video": 3 * 4, "video_llava": 3 * 17}
_TIMESTAMPED = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
VIDEO_TYPES = ("qwen2_vl", "qwen2_5_vl", *_TIMESTAMPED, *_FRAME_TOKENS)


def video(model_type, generator):
    """Return the tokens that stand for one video, and its tensors."""
    if model_type not in VIDEO_TYPES:
        raise KeyError(model_type)
    if model_type in _FRAME_TOKENS:
        pixels = torch.randn(1, 3, 3, SIDE, SIDE, generator=generator)
        return [VIDEO] * _FRAME_TOKENS[model_type], {"pixel_values_videos": pixels}
    pixels = torch.randn(2 * PATCHES, 2 * 3 * PATCH**2, generator=generator)
    inputs = {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[2, ROWS, COLUMNS]])}
    if model_type == "qwen2_5_vl":
        inputs["second_per_grid_ts"] = torch.tensor([1.0])
    step = [VIDEO] * (PATCHES // 4)
    between = [END, 60, 61, START] if model_type in _TIMESTAMPED else []
    return [*step, *between, *step], inputs
