"""A model's `generate`, with an engine in the place of its decoding loop."""

from typing import Any

from transformers import GenerationMixin

from regraft.adapter import compat
from regraft.patching.decoding import DecodingCall
from regraft.patching.limits import NotServedError, require_plain_call, require_plain_peft, served_by_all
from regraft.patching.method import PatchedMethod


class PatchedGenerate(PatchedMethod):
    name = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.engine.model is not None:  # closing the engine ends the patch
            try:
                if self.engine.is_in_step:
                    raise NotServedError("it comes from a logits processor of another call")
                require_plain_peft(self.engine.model)
                require_plain_call(self.model, self._stock, args, kwargs)
            except NotServedError as reason:
                self.note(reason)
            else:
                return GenerationMixin.generate(_Host(self), *args, **kwargs)
        return self._stock(*args, **kwargs)


class _Host:
    """Stands for the model in transformers' `generate`, which prepares a call and then runs its class's `_sample`.

    The public way to replace that loop, `custom_generate`, loses the streamer and the tokenizer of `stop_strings`.
    """

    def __init__(self, patched: PatchedGenerate) -> None:
        self._patched = patched

    def __getattr__(self, name: str) -> Any:
        return getattr(self._patched.model, name)

    def sample(self, input_ids: Any, synced_gpus: bool = False, **arguments: Any) -> Any:
        try:
            with served_by_all(synced_gpus, input_ids.device):
                call = DecodingCall(self._patched.engine, input_ids, **arguments)
        except NotServedError as reason:
            self._patched.note(reason)
        else:
            return call.run()
        return compat.sample(self._patched.model)(input_ids, synced_gpus=synced_gpus, **arguments)


setattr(_Host, compat.sample.name, _Host.sample)
