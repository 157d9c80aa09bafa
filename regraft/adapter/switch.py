"""Makes `attn_implementation="regraft"` known to transformers, without importing it or torch."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

NAME = "regraft"
_REGISTRY_MODULE = "transformers.modeling_utils"  # takes seconds to import, and every model needs it


def register() -> None:
    """Takes effect now if transformers' model code is loaded, and otherwise as soon as it is."""
    if _REGISTRY_MODULE in sys.modules:
        _register_now()
    elif _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _register_now() -> None:
    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    from regraft.adapter import switch_attention

    AttentionInterface.register(NAME, switch_attention.attend)
    # For a name with no mask function, transformers drops padding, causality and windows.
    AttentionMaskInterface.register(NAME, switch_attention.make_mask)


class _RegisterAfterImport:
    """A finder that leaves the finding to the others, and adds one step to one import."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _REGISTRY_MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # an archive's loader serves all of its modules
                _register_now()

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


_FINDER = _RegisterAfterImport()
