"""Every private name of PyTorch that regraft uses."""

from typing import Any

from regraft.private_names import Attribute, find

_MODULE = "torch.nn:Module"

tree_leaves = find("torch.utils._pytree", "tree_leaves")
tree_flatten = find("torch.utils._pytree", "tree_flatten")
tree_unflatten = find("torch.utils._pytree", "tree_unflatten")
tree_map = find("torch.utils._pytree", "tree_map")
tree_map_only = find("torch.utils._pytree", "tree_map_only")
has_avx512_bf16 = find("torch.cpu", "_is_avx512_bf16_supported")
are_functorch_transforms_active = find("torch._C", "_are_functorch_transforms_active")
get_fp32_precision = find("torch._C", "_get_fp32_precision_getter")
set_fp32_precision = find("torch._C", "_set_fp32_precision_setter")

# Unlike PyTorch's Python context managers, these guards cannot be interrupted halfway.
InferenceMode = find("torch._C", "_InferenceMode")
DisableAutocast = find("torch._C", "_DisableAutocast")
set_grad_enabled = find("torch._C", "_set_grad_enabled")

# Subclasses of Tensor, and tracing.
DisableTorchFunction = find("torch._C", "DisableTorchFunction")
DisableTorchFunctionSubclass = find("torch._C", "DisableTorchFunctionSubclass")
TorchDispatchMode = find("torch.utils._python_dispatch", "TorchDispatchMode")
disabled_torch_function = find("torch._C", "_disabled_torch_function_impl")
make_wrapper_subclass = find("torch:Tensor", "_make_wrapper_subclass")
_skips_dynamo = Attribute("torch.utils._python_dispatch:TorchDispatchMode", "_should_skip_dynamo")
# A dispatch mode whose first use does not import dynamo, which takes seconds.
WithoutDynamo: Any = type("WithoutDynamo", (TorchDispatchMode,), {_skips_dynamo.name: classmethod(lambda cls: False)})
schema_of = Attribute("torch._ops:OpOverload", "_schema")
is_view = find("torch:Tensor", "_is_view")
version_of = Attribute("torch:Tensor", "_version")

# A module's own tables, and how it is called.
parameters_of = Attribute(_MODULE, "_parameters")
buffers_of = Attribute(_MODULE, "_buffers")
modules_of = Attribute(_MODULE, "_modules")
pre_hooks_of = Attribute(_MODULE, "_forward_pre_hooks")
hooks_of = Attribute(_MODULE, "_forward_hooks")
HOOK_FLAGS = [
    Attribute(_MODULE, name).name
    for name in ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
]
GLOBAL_HOOK_PREFIX = "_global"  # before a table's name, it gives the table of torch.nn.modules.module for all modules
for _table in (pre_hooks_of, hooks_of):
    Attribute("torch.nn.modules.module", GLOBAL_HOOK_PREFIX + _table.name)
call_impl = Attribute(_MODULE, "_call_impl")

# What torch.compile leaves on a module or a function.
compiled_call = Attribute(_MODULE, "_compiled_call_impl")
uncompiled_function = Attribute("torch._dynamo.eval_frame", "_torchdynamo_orig_callable")

# FSDP1.
fsdp_module = Attribute("torch.distributed.fsdp.fully_sharded_data_parallel", "_fsdp_wrapped_module")
is_flat_parameter = Attribute("torch.distributed.fsdp._flat_param", "_is_flat_param")
