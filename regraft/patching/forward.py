"""A model's `forward`, with an engine in the place of its layers."""

import inspect
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.check.gathered import ShardedError
from regraft.adapter.heads.head import Head, clear_padding, head_of, padded
from regraft.adapter.paged_model import PagedModel
from regraft.engine.engine import Engine
from regraft.engine.request_builder import RequestBuilder
from regraft.errors import UnsupportedModelError, describe
from regraft.options import EngineKeywords
from regraft.patching.forward_limits import Batch, fewest_tokens, plain_inputs, require_inference, require_served
from regraft.patching.limits import NotServedError, require_plain_peft
from regraft.patching.method import PatchedMethod
from regraft.runtime.requests import EmbedRequest


class PatchedForward(PatchedMethod):
    name = "forward"

    def __init__(self, engine: Engine, options: EngineKeywords) -> None:
        super().__init__(engine, options)
        self._signature = inspect.signature(type(self.model).forward)
        self._fewest_tokens = fewest_tokens(self.model, engine.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Closing the engine ends the patch. Its own checks may run the user's model.
        if not (torch.compiler.is_compiling() or self.engine.model is None or self.engine.is_in_step):
            ids = args[0] if args else kwargs.get("input_ids")
            try:
                if type(ids) is not Tensor or ids.numel() >= self._fewest_tokens:
                    return self._serve(args, kwargs)
            except NotServedError as reason:
                self.note(reason)
        return self.stock(*args, **kwargs)

    def _serve(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        engine, model = self.engine, self.model
        is_wrapped = getattr(self.stock, "__func__", None) is not type(model).forward
        if is_wrapped or vars(model).get(self.name) is not self:
            raise NotServedError("the model's forward has a wrapper")
        require_inference(model)
        require_plain_peft(engine.model)
        if engine.options.ranks > 1:
            raise NotServedError("the engine has several ranks")
        inputs = plain_inputs(model, self._signature, args, kwargs)
        batch = Batch(inputs)
        builder = self._builder()
        head: Head = engine.between_steps(lambda: head_of(builder.prepared, model))
        require_served(model, builder, head, batch, inputs)
        requests = builder.adopt([EmbedRequest(at, prompt, None) for at, prompt in enumerate(batch.prompts(model))])
        rows = self._run(requests)
        output = engine.between_steps(lambda: head.in_own_dtype(padded(rows, batch.kept), inputs))
        return clear_padding(output, batch.kept) if batch.side else output

    def _builder(self) -> RequestBuilder:
        """An engine in fallback mode is slower than a padded batch, so it is not even asked to look for changes."""
        try:
            if not (reason := self.engine.report.reason):
                builder = self.engine.request_builder()
                if isinstance(builder.prepared.model, PagedModel):
                    return builder
                reason = builder.prepared.reason
        except UnsupportedModelError as error:  # the model has changed, or is sharded
            if self.engine.options.strict and not isinstance(error, ShardedError):
                raise
            raise NotServedError(describe(error).removesuffix(".")) from None
        raise NotServedError(f"the engine is in fallback mode, as {reason}")

    def _run(self, requests: list[EmbedRequest]) -> list[Tensor]:
        with self.engine.submit(look_for_changes=False) as submission:
            submission.add(requests)
            try:
                states = {request: request.result() for request, _ in submission}
            except FloatingPointError:
                raise NotServedError("its hidden states are not finite") from None
        return [states[request] for request in requests]
