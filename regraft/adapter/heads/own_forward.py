"""The whole forward pass in the model's own code, for a head that cannot run on the engine's hidden states."""

import contextlib
from collections.abc import Iterator
from typing import Any

from regraft.adapter.changes.hooks import HookBridge
from regraft.adapter.check.faithfulness import keep_weights_private
from regraft.adapter.heads.head import Head
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.rewrite.peft_layers import settle_peft_layers
from regraft.adapter.rewrite.twin import twin


def whole_model(prepared: PreparedModel, source: Any, head: Head) -> Any:
    """A twin with the user's hooks, and with the engine's linears if the head gives the same on those."""
    if prepared.rewrite is None:
        return prepared.model.module
    if head.is_faithful and not prepared.hooks.active:
        return head.whole
    model = twin(prepared.unpaged if head.is_faithful else source)
    if not head.is_faithful:
        settle_peft_layers(model)
        keep_weights_private(model, prepared.backend)
    HookBridge(source, model).update()
    return model


@contextlib.contextmanager
def in_eval_mode(model: Any, source: Any) -> Iterator[None]:
    """A `forward` that was set on an instance may lead from the twin `model` back to the user's modules."""
    leads_back = any("forward" in vars(module) for module in model.modules())
    with contextlib.ExitStack() as undo:
        for module in source.modules() if leads_back else ():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        yield
