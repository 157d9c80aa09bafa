"""Quantised models that transformers has loaded."""

from torch import nn

from regraft.torch_compat import pre_hooks_of


def finish_loading(model: nn.Module) -> None:
    """compressed-tensors leaves decompression to a model's first call. Its modules cannot run before that."""
    if handle := getattr(model, "ct_decompress_hook", None):
        pre_hooks_of(model)[handle.id](model, ())
