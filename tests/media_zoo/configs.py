"""Tiny configs, made by shrinking the default config's fields by name."""

import copy
import dataclasses
import functools

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from .. import zoo
from .core import CONFIGS, END, FRAMES, HIDDEN, MELS, PATCH, PLACEHOLDER, RESERVED, SIDE, START, TOWER, VIDEO, VOCAB
from .exceptions import exceptions

# A type in two mappings gets the later one's class, so SeamlessM4T reads speech.
CLASS_NAMES = {
    **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def _by_name(*rows):
    return {name: value for value, names in rows for name in names.split()}


# Each value goes to whichever of the listed fields a config class declares.
_EVERYWHERE = _by_name(
    (VOCAB, "src_vocab_size tgt_vocab_size"),
    (HIDDEN, "out_hidden_size text_hidden_size output_dim"),
    (2, """encoder_layers decoder_layers num_encoder_layers num_decoder_layers encoder_num_hidden_layers
        decoder_num_hidden_layers speech_encoder_layers layers depth resampler_depth"""),
    (4, """encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads
        decoder_num_key_value_heads speech_encoder_attention_heads"""),
    (96, """encoder_ffn_dim decoder_ffn_dim d_ff mlp_dim speech_encoder_intermediate_size projector_hidden_size
        alignment_intermediate_size projection_intermediate_size projection_hidden_dim"""),
    (16, "d_kv resampler_head_dim resampler_dim_head subsampling_conv_channels conv_channels num_conv_pos_embeddings"),
    (2, "resampler_n_heads resampler_heads num_conv_pos_embedding_groups"),
    (4, "num_query_tokens latent_query_num resampler_n_latents resampler_num_latents mm_tokens_per_image"),
    (TOWER, "encoder_hidden_size image_text_hidden_size projection_dim output_channels"),
    (128, "max_encoder_position_embeddings max_decoder_position_embeddings max_target_positions"),
    (SIDE, "image_size"),
    (PATCH, "patch_size"),
    ([[SIDE, 2 * SIDE]], "image_grid_pinpoints"),
    (MELS, "num_mel_bins input_feat_per_channel feature_projection_input_dim"),
    (FRAMES // 2, "max_source_positions"),
    (32, "base_channels"),
    ([1, 1, 1], "channel_multiplier"),
    (1, "num_res_blocks decoder_start_token_id"),
    (8, "latent_channels"),
    (None, "forced_eos_token_id"),
    (PLACEHOLDER, "image_token_id image_token_index image_patch_id"),
    (VIDEO, "video_token_id video_token_index"),
    (START, "vision_start_token_id image_start_token_id boi_token_id boi_token_index im_start_id image_start_id"),
    (END, "vision_end_token_id image_end_token_id eoi_token_id eoi_token_index im_end_id image_end_id"),
)  # fmt: skip
_TEXT = _EVERYWHERE | {"embed_dim": HIDDEN}
_TOWER = _EVERYWHERE | _by_name(
    (TOWER, "hidden_size d_model embed_dim hidden_dim"),
    (48, "intermediate_size moe_intermediate_size"),
    (2, "num_hidden_layers num_layers num_blocks num_attention_heads num_heads attention_heads num_key_value_heads"),
    (16, "head_dim dim_head num_position_embeddings num_patches"),
    (4, "pos_emb_height pos_emb_width posemb_grid_size n_routed_experts"),
    (VOCAB, "vocab_size"),
    (SIDE, "window_size"),
    ([1], "fullatt_block_indexes global_attn_indexes"),
    ([0], "deepstack_visual_indexes"),
)  # fmt: skip
_TEXT_PARTS = ("text_config", "decoder", "decoder_config", "encoder", "thinker_config")


def _merge(fields, changes):
    merged = dict(fields)
    for name, value in changes.items():
        nested = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _merge(fields[name], value) if nested else value
    return merged


def _shrink(default, tower=False):
    """Return the constructor arguments of a tiny version of a full-size config."""
    declared = [field.name for field in dataclasses.fields(default)]
    sizes = _TOWER if tower else _TEXT
    fields = ({} if tower else zoo._shrink(default)) | {name: sizes[name] for name in declared if name in sizes}
    if not tower:
        fields |= zoo._SPECIAL.get(default.model_type, {})
    for name in {"audio_token_id", "audio_token_index"}.intersection(declared):
        fields[name] = PLACEHOLDER - 1 if "vision_config" in declared else PLACEHOLDER
    spare = iter(range(RESERVED, PLACEHOLDER - 1))
    for name in declared:
        if name in fields and name not in default.sub_configs:
            continue
        value = vars(default).get(name)  # Reading an attribute that varies by layer would raise.
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrink(value, tower or name not in _TEXT_PARTS)
            if value.model_type:
                fields[name]["model_type"] = value.model_type
        elif name.endswith(("_id", "token_index")) and isinstance(value, int) and value >= RESERVED:
            fields[name] = next(spare)
        elif tower and name.endswith("layer_types") and value:
            fields[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return _merge(fields, exceptions(default.model_type))


@functools.cache
def _fields(model_type):
    return CONFIGS.get(model_type) or _shrink(CONFIG_MAPPING[model_type]())


def tiny_config(model_type):
    # Config constructors modify the lists and dicts they are given.
    return CONFIG_MAPPING[model_type](**copy.deepcopy(_fields(model_type)))
