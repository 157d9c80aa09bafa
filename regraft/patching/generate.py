"""A model's `generate`, with an engine in the place of its encoder and its decoding loops."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from regraft.adapter import compat
from regraft.adapter.check.gathered import ShardedError
from regraft.adapter.media.encoder import MediaEncoder
from regraft.adapter.media.inputs import reads_media
from regraft.engine.request_builder import RequestBuilder
from regraft.patching.beams import BeamCall
from regraft.patching.call import with_encoder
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
                require_plain_call(self.model, self.stock, args, kwargs)
            except NotServedError as reason:
                self.note(reason)
            else:
                host: Any = object.__new__(_host_class(self.model.__class__))
                vars(host).update(vars(self.model), engine_call=_Call(self))
                del vars(host)[self.name]
                return host.generate(*args, **kwargs)
        return self.stock(*args, **kwargs)


class _Call:
    """The parts of one `generate` that the engine may serve. Whatever it does not is left to the user's model."""

    def __init__(self, patched: PatchedGenerate) -> None:
        self._patched, self._engine, self._model = patched, patched.engine, patched.model

    @functools.cached_property
    def _builder(self) -> RequestBuilder:
        """One look for changes serves all the loops that long audio takes."""
        return self._engine.request_builder()

    def loop(self, kind: Any, stock: Any, input_ids: Tensor, synced_gpus: bool = False, **arguments: Any) -> Any:
        try:
            with served_by_all(synced_gpus, input_ids.device):
                call = kind(self._engine, self._builder, input_ids, **arguments)
        except NotServedError as reason:
            self._patched.note(reason)
        else:
            return call.run()
        return stock(self._model)(input_ids, synced_gpus=synced_gpus, **arguments)

    def encode(self, inputs: Tensor, model_inputs: dict[str, Any], name: str, config: Any) -> dict[str, Any]:
        arguments = inputs, model_inputs, name, config
        has_media = any(isinstance(each, Tensor) and each.is_floating_point() for each in model_inputs.values())
        is_plain = not (config.output_attentions or config.output_hidden_states)
        if is_plain and (has_media or self._model.config.is_encoder_decoder):
            found = self._on_encoder(frozenset(["encode", *model_inputs]), lambda encoder: encoder.encode(*arguments))
            if found is not None:
                return found
        return compat.prepare_encoder(self._model)(*arguments)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A pass with no cache, such as the one that detects a language. The encoder's work is kept for the loop."""
        is_ours = kwargs.get("use_cache") is False and not self._engine.is_in_step
        found = self._on_encoder("forward", lambda encoder: encoder.module(*args, **kwargs)) if is_ours else None
        return self._model(*args, **kwargs) if found is None else found

    def _on_encoder(self, kind: Any, work: Callable[[MediaEncoder], Any]) -> Any:
        try:
            is_served = reads_media(self._model) and self._engine.options.ranks == 1
            return with_encoder(self._builder, kind, work) if is_served else None
        except NotServedError as reason:
            self._patched.note(reason)
        except ShardedError:  # the loop says so
            pass
        return None


@functools.cache
def _host_class(model_class: Any) -> type:
    """That of a shallow copy which stands for the model in its `generate`, and so in any `super().generate`.

    The public way to replace the loop, `custom_generate`, loses the streamer and the tokenizer of `stop_strings`.
    """
    members = {
        compat.sample.name: lambda self, *a, **k: self.engine_call.loop(DecodingCall, compat.sample, *a, **k),
        compat.beam_search.name: lambda self, *a, **k: self.engine_call.loop(BeamCall, compat.beam_search, *a, **k),
        compat.prepare_encoder.name: lambda self, *args: self.engine_call.encode(*args),
        "__call__": lambda self, *args, **kwargs: self.engine_call.forward(*args, **kwargs),
        "__module__": model_class.__module__,
    }
    return type(model_class.__name__, (model_class,), members)
