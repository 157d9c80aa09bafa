"""Every private name of transformers that regraft uses, and those of accelerate, kernels and safetensors."""

import torch

from regraft.private_names import Attribute, find

_MODEL, _CONFIG = "transformers:PreTrainedModel", "transformers:PreTrainedConfig"
_GENERATION, _EXPERTS = "transformers:GenerationMixin", "transformers.integrations.moe"

# Loading.
decode_special_floats = find(_CONFIG, "_decode_special_floats")
get_model_class = find("transformers.models.auto.auto_factory", "_get_model_class")
model_mapping = Attribute("transformers.models.auto.auto_factory", "_model_mapping")
from_config = Attribute(_MODEL, "_from_config")
get_dtype_plan = Attribute(_MODEL, "_get_dtype_plan")
weight_conversions = Attribute("transformers.core_model_loading", "_weight_conversions")
adjust_missing_and_unexpected_keys = Attribute(_MODEL, "_adjust_missing_and_unexpected_keys")
move_missing_keys_from_meta = Attribute(_MODEL, "_move_missing_keys_from_meta_to_device")
is_initialized = Attribute(_MODEL, "_is_hf_initialized")
is_parameter = Attribute("torch.nn.parameter", "_is_param")
peft_config_loaded = Attribute("transformers.integrations.peft", "_hf_peft_config_loaded")
original_hash = Attribute("transformers:GenerationConfig", "_original_object_hash")
ignored_on_save = Attribute(_MODEL, "_keys_to_ignore_on_save")
listed_dtypes = Attribute("safetensors.torch", "_TYPES")


def dtypes_of(library: object) -> dict[str, torch.dtype]:
    """By their names in a file. The table of `safetensors.torch` lacks one that it writes."""
    return listed_dtypes(library) | {"F8_E8M0": torch.float8_e8m0fnu}


# Attention, experts and sharding.
attention_name = Attribute(_CONFIG, "_attn_implementation")
own_attention_name = Attribute(_CONFIG, "_attn_implementation_internal")
experts_name = Attribute(_CONFIG, "_experts_implementation")
own_experts_name = Attribute(_CONFIG, "_experts_implementation_internal")
local_functions = Attribute("transformers.utils.generic:GeneralInterface", "_local_mapping")
global_functions = Attribute("transformers.utils.generic:GeneralInterface", "_global_mapping")
apply_gate = Attribute(_EXPERTS, "_apply_gate")
apply_post_expert_norm = Attribute(_EXPERTS, "_apply_post_expert_norm")
get_parameter_plan = find("transformers.distributed.parallel_utils", "_get_parameter_plan")
short_conv = Attribute("transformers.models.qwen4_exp.modeling_qwen4_exp:Qwen4ExpTextPLELayer", "_short_conv")
rnn_scan = Attribute("transformers.models.recurrent_gemma.modeling_recurrent_gemma:RecurrentGemmaRglru", "_rnn_scan")

# Generating.
sample = Attribute(_GENERATION, "_sample")
beam_search = Attribute(_GENERATION, "_beam_search")
prepare_encoder = Attribute(_GENERATION, "_maybe_prepare_encoder_kwargs_for_generation")
prepare_generation_config = Attribute(_GENERATION, "_prepare_generation_config")
update_model_kwargs = Attribute(_GENERATION, "_update_model_kwargs_for_generation")
pad_token_tensor = Attribute(_GENERATION, "_pad_token_tensor")
eos_token_tensor = Attribute(_GENERATION, "_eos_token_tensor")
project_to_logits = Attribute("transformers.modeling_layers:MtpModel", "_project_to_logits")
prefix_function = Attribute("transformers:PrefixConstrainedLogitsProcessor", "_prefix_allowed_tokens_fn")
prefix_beams = Attribute("transformers:PrefixConstrainedLogitsProcessor", "_num_beams")

# Hub kernels.
_LAYERS = "kernels._internals.layer.layer"
kernel_repository = Attribute(_LAYERS, "_kernel_repo")
kernel_functions = Attribute(_LAYERS, "_kernel_funcs")
loaded_kernel_layers = find(_LAYERS, "_CACHED_LAYER")

# What the libraries leave on a module, and which changes no result.
captures_outputs = Attribute("transformers.utils.output_capturing", "_output_capturing_hooks_installed")
accelerate_hook = Attribute("accelerate.hooks", "_hf_hook")
BOOKKEEPING = [
    accelerate_hook.name,
    captures_outputs.name,
    Attribute(_MODEL, "_require_grads_hook").name,
    Attribute(_MODEL, "_require_grads_hooks").name,
    "rope_deltas",  # of Qwen-VL's last prompt, for passes that are given no positions
    # TRL sets these around each rollout. They act only in train mode.
    "gradient_checkpointing",
    Attribute(_MODEL, "_gradient_checkpointing_func").name,
]
