"""The whole forward pass in the model's own code, for a head that cannot run on the engine's hidden states."""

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
