"""The models are as small as they can be, because the interpreter takes milliseconds for each program of a kernel."""

import copy
import functools

import regraft
from tests.kernels.triton.harness import DEVICE
from tests.zoo import tiny_model

ON_GPU = DEVICE.type == "cuda"
_ONE_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = {
    "llama": _ONE_HEAD | {"num_hidden_layers": 1},
    "jamba": _ONE_HEAD | {"num_hidden_layers": 2, "num_experts": 3, "intermediate_size": 16, "mamba_expand": 1},
    "qwen3_next": _ONE_HEAD
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
}


@functools.cache
def reference(model_type):
    return tiny_model(model_type, **SMALL.get(model_type, {}))


def on_triton(model, **options):
    options = {"max_batch_tokens": 16, "max_requests": 4, "cache_tokens": 128, "page_size": 4} | options
    return regraft.wrap(copy.deepcopy(model).to(DEVICE), backend="triton", strict=True, **options)


@functools.cache
def shared_engine(model_type):
    return on_triton(reference(model_type))


def executor_of(engine):
    return engine._loop.stepper.executor
