"""Turns a call's arguments into requests, or refuses the whole call before any work starts."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from regraft.adapter.lora.modules import base_of
from regraft.adapter.media.inputs import main_inputs
from regraft.adapter.token_types import count_token_types, zeros_change_nothing
from regraft.engine.keywords import TemplateArgs
from regraft.engine.lifecycle import AnyStepper
from regraft.engine.loop import Loop
from regraft.engine.media_reader import MediaReader, Unread
from regraft.errors import RequestError, UnsupportedModelError
from regraft.runtime.requests import POOLINGS, BeamRequest, EmbedRequest, GenerateRequest, Request, ScoreRequest
from regraft.sampling import replies
from regraft.sampling.beams import BeamSearch
from regraft.sampling.generation import Generation
from regraft.sampling.parameters import Sampling, given_fields, per_prompt
from regraft.sampling.resolution import ResolvedSampling, SamplingDefaults
from regraft.sampling.tool_choice import ToolUse
from regraft.text import chat, joins
from regraft.text.messages import Reply, ReplyRules
from regraft.text.prompts import ModelLimits, Prompt, PromptReader, refuse, with_continuations

_Samples = tuple[list[GenerateRequest], bool]
MAX_SAMPLES_IN_CALL = 1 << 20  # beyond each prompt's first. At about 2 kB each, more would exhaust a small machine
_Request = TypeVar("_Request", bound=Request)


def _causes(prompts: Sequence[Unread]) -> dict[int, str]:
    return {index: prompt for index, prompt in enumerate(prompts) if isinstance(prompt, str)}


def _reply_to(request: GenerateRequest, rules: ReplyRules) -> Reply:
    generation = request.generation
    text_of = generation.text_of if generation.settings.skip_special_tokens else None
    return Reply(rules, request.prompt, text_of, is_content=generation.is_answer)


class RequestBuilder:
    """Makes requests for the model as it was when `engine.request_builder` gave this.

    `generate`, `chat`, `score` and `embed` take what the engine's methods do, and raise what they do. The first three
    also say whether the call has a single result, and not a list. `fields` are those of `Sampling`.
    """

    def __init__(
        self, loop: Loop, stepper: AnyStepper, model: Any, tokenizer: Any, processor: Any, defaults: SamplingDefaults
    ) -> None:
        self._model, self._tokenizer, self._defaults, self._key = model, tokenizer, defaults, loop.key
        self.prepared, self._max_length = stepper.prepared, stepper.max_length
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._processor, self.media = processor, MediaReader(loop, stepper, base := base_of(model))
        limits = ModelLimits(
            self.prepared.vocabulary,
            self.prepared.embedding_width,
            self._max_length,
            functools.partial(zeros_change_nothing, model),
            count_token_types(base),
            main_inputs(base),
            self.media.placeholders,
        )
        self.reader = PromptReader(tokenizer, limits)

    def generate(self, prompts: Any, sampling: Any = None, add_special_tokens: bool = True, **fields: Any) -> _Samples:
        read, single = self.reader.read(prompts, add_special_tokens)
        requests, sampled = self._generating(read, sampling, fields)
        return requests, single and not sampled

    def chat(self, messages: Any, sampling: Any = None, tools: Any = None, **fields: Any) -> _Samples:
        template = {name: fields.pop(name, None) for name in ("continue_final_message", "chat_template_kwargs")}
        tokenizer, choice = self._tokenizer, (fields.pop("tool_choice", None), fields.pop("parallel_tool_calls", None))
        use = ToolUse.of(
            tokenizer, chat.reply_format(tokenizer, tools, template["chat_template_kwargs"]), tools, *choice
        )
        prompts, single = chat.render(
            tokenizer, messages, tools=use.shown, **template, max_length=self._max_length, processor=self._processor
        )
        checked = [prompt if callable(prompt) else self.reader.check(prompt) for prompt in prompts]
        requests, sampled = self._generating(checked, sampling, fields, use)
        for request in requests:
            request.reply = _reply_to(request, use.rules)
        return requests, single and not sampled

    def stream(self, prompt: Any, sampling: Any = None, **fields: Any) -> GenerateRequest:
        """The one request of a prompt or a conversation, with its output cut into pieces."""
        if chat.is_conversation(prompt):
            fields.pop("add_special_tokens", None)  # the template writes them
            requests, _ = self.chat(prompt, sampling, **fields)
        elif any([fields.pop(name, None) for name in TemplateArgs.__annotations__]):  # noqa: C419
            raise RequestError("tools and template arguments apply only to a conversation. Give a list of messages.")
        else:
            requests, _ = self.generate(prompt, sampling, **fields)
        if len(requests) != 1:
            raise RequestError(f"A stream has one output, and this has {len(requests)}. Use engine.as_completed.")
        return self.in_pieces(requests)[0]

    @staticmethod
    def in_pieces(requests: list[GenerateRequest]) -> list[GenerateRequest]:
        """Makes a stream of each of these requests from `generate` or `chat`."""
        for request in requests:
            request.pieces = []
        return requests

    def _generating(
        self, prompts: Sequence[Unread], sampling: Any, overrides: Mapping[str, Any], use: ToolUse | None = None
    ) -> _Samples:
        """The requests, prompt by prompt, and whether `num_return_sequences` is set for any."""
        self.require_head()
        samplings, shared_seed = per_prompt(sampling, overrides, len(prompts))
        settings: list[ResolvedSampling] = []
        causes: dict[int, str] = {}
        for index, each in enumerate(samplings):
            try:
                repeats = settings and each is samplings[index - 1] and index - 1 not in causes
                settings.append(settings[-1] if repeats else self._resolve(each, use))
            except RequestError as error:
                if shared_seed:
                    raise RequestError(str(error), range(len(prompts))) from None
                causes[index] = str(error)
                settings.append(ResolvedSampling())

        def check(index: int, prompt: Prompt) -> Prompt | str:
            if use and index not in causes and (for_this := use.after(prompt)) is not use:
                settings[index] = self._resolve(samplings[index], for_this)
            if use and (constraint := settings[index].constraint):
                prompt = replies.at_content(self._tokenizer, prompt, constraint, use.rules.format)  # type: ignore[assignment]
            checked = self.reader.check(prompt)
            more, context = (0, 1) if self._has_encoder else (1, len(checked))
            return self._input_fault(checked, more) or settings[index].refusal(context) or checked

        prompts = [check(index, each) if isinstance(each, Prompt) else each for index, each in enumerate(prompts)]
        refuse(causes | _causes(prompts))
        if (more := sum((each.num_return_sequences or 1) - 1 for each in settings)) > MAX_SAMPLES_IN_CALL:
            raise RequestError(
                f"num_return_sequences asks for {more:,} samples beyond each prompt's first, and the limit for a call "
                f"is {MAX_SAMPLES_IN_CALL:,}. Split the call.",
                range(len(prompts)),
            )
        requests, ready = [], self._with_media(prompts, [each.adapter for each in settings], check)
        rows: Counter[tuple[int, ...]] = Counter()  # how many requests each set of the caller's processors has so far
        for index, (prompt, resolved) in enumerate(zip(ready, settings, strict=True)):
            count = resolved.num_return_sequences or 1
            shared = tuple(map(id, given_fields(samplings[index]).get("logits_processor", ())))
            requests += self.samples(index, prompt, resolved, count, shared_seed, first_row=rows[shared])
            rows[shared] += count
        return requests, any(each.num_return_sequences for each in settings)

    def samples(
        self,
        index: int,
        prompt: Prompt,
        settings: ResolvedSampling,
        count: int,
        shared_seed: bool,
        context: Any = None,
        first_row: int = 0,
    ) -> list[Any]:
        """The first computes the prompt, and the others are forked from it. Or they are the best of a beam search."""
        room, before = self._max_length - len(prompt), prompt.token_ids
        if self._has_encoder:
            start = (prompt.source or self.media.with_source(Prompt([])).source).start  # type: ignore[union-attr]
            room, context = self._max_length - len(start), start if context is None else context
        options: dict[str, Any] = {"room": room, "shared_seed": shared_seed, "context": context}
        options["continues_prompt"] = not self._has_encoder and prompt.turn != "new"
        if prompt.turn == "new" and settings.constraint:
            options["is_answer"] = replies.is_all_content(self._tokenizer, settings.constraint)
        options["source"] = before if self._has_encoder else None
        generations = (
            Generation(index, sample, before, settings, self._tokenizer, row=first_row + sample, **options)
            for sample in range(count)
        )
        if settings.num_beams > 1:
            search = BeamSearch(next(generations))
            return self.adopt([BeamRequest(prompt, search, rank) for rank in range(count)], settings.adapter)
        leader, *followers = (GenerateRequest(prompt, generation) for generation in generations)
        leader.followers = followers
        for follower in followers:
            follower.follows = True
        return self.adopt([leader, *followers], settings.adapter)

    def score(
        self,
        prompts: Any,
        continuations: Any = None,
        add_special_tokens: bool = True,
        adapter: str | None = None,
        top_logprobs: int | None = None,
    ) -> tuple[list[ScoreRequest], bool]:
        top_count = min(Sampling(top_logprobs=top_logprobs).top_logprobs or 0, self.prepared.logit_width)
        requests, single = self._scoring(prompts, continuations, add_special_tokens, self._known_adapter(adapter))
        for request in requests:
            request.top_count = top_count
        return self.adopt(requests, adapter), single

    def _scoring(
        self, prompts: Any, continuations: Any, add_special_tokens: bool, adapter: str | None
    ) -> tuple[list[ScoreRequest], bool]:
        self.require_head()
        items, single = self.reader.split(prompts)
        read, _ = self.reader.read(items, add_special_tokens)
        if continuations is None:
            if self._has_encoder:
                raise RequestError("An encoder-decoder model scores only an output for an input. Give continuations.")
            causes = {index: cause for index, prompt in enumerate(read) if (cause := self._unscorable(prompt, None))}
            refuse(causes)
            ids = [prompt.token_ids for prompt in self._good(read)]
            return [ScoreRequest(index, Prompt(each[:1]), each[1:]) for index, each in enumerate(ids)], single

        pairs, ends, single = with_continuations(list(zip(items, read, strict=True)), single, continuations)
        items, read = [item for item, _ in pairs], [prompt for _, prompt in pairs]
        targets = [self._continuation(*each) for each in zip(items, read, ends, strict=True)]
        faults = (self._unscorable(*each) for each in zip(read, targets, strict=True))
        refuse({index: cause for index, cause in enumerate(faults) if cause})
        has_inputs = any(prompt.inputs for prompt in self._good(read))
        ready = self._with_media(read, [adapter] * len(read)) if has_inputs else self._good(read)
        scored = enumerate(zip(ready, self._good(targets), strict=True))
        return [ScoreRequest(at, prompt, end.token_ids) for at, (prompt, end) in scored], single

    def embed(self, prompts: Any, pooling: str | None, add_special_tokens: bool = True) -> list[EmbedRequest]:
        return self.embed_read(self.reader.read(prompts, add_special_tokens)[0], pooling)

    def embed_read(self, read: Sequence[Prompt | str], pooling: str | None, kind: Any = EmbedRequest) -> list[Any]:
        """As `embed`, for prompts that have been read. `kind` may be a subclass of the request."""
        if pooling not in POOLINGS:
            raise RequestError(f"pooling must be 'mean', 'first', 'last' or None, not {pooling!r}.")
        refuse({index: cause for index, prompt in enumerate(read) if (cause := self._input_fault(prompt, 0))})
        ready, no_rows = self._with_media(read, [None] * len(read)), "in fallback mode, embed needs tokens"
        refuse({index: no_rows for index, prompt in enumerate(ready) if not len(prompt)})
        return self.adopt([kind(index, prompt, pooling) for index, prompt in enumerate(ready)])

    def adopt(self, requests: list[_Request], adapter: str | None = None) -> list[_Request]:
        """Marks requests that have been checked against this engine's model as its own, and gives them the adapter."""
        for request in requests:
            request.engine_key, request.adapter = self._key, self._known_adapter(adapter)
            request.prompt = self.media.with_source(request.prompt)
        return requests

    def _with_media(
        self,
        prompts: Sequence[Unread],
        adapters: Sequence[str | None],
        check: Callable[[int, Prompt], Prompt | str] = lambda _, prompt: prompt,
    ) -> list[Prompt]:
        """Encodes the media of prompts that have no fault so far."""
        read = self.media.read(prompts, adapters, check)
        refuse(_causes(read))
        return self._good(read)

    def _input_fault(self, prompt: Prompt | str, more_tokens: int) -> str | None:
        return self.fault(prompt, more_tokens) or self.media.fault(prompt)  # type: ignore[arg-type]

    def _known_adapter(self, name: str | None) -> str | None:
        adapters = self.prepared.adapters
        if name is not None and name not in adapters:
            loaded = f"; the loaded ones are {', '.join(map(repr, adapters))}" if adapters else ""
            raise RequestError(f"There is no adapter {name!r}{loaded}. Load it with engine.load_adapter.")
        return name

    def _resolve(self, sampling: Sampling, use: ToolUse | None) -> ResolvedSampling:
        self._known_adapter(sampling.adapter)
        if use is None:
            return self._defaults.resolve(sampling)
        return self._defaults.resolve(use.applied_to(sampling), use.grammar)

    def fault(self, prompt: Prompt | str, more_tokens: int) -> str | None:
        if isinstance(prompt, str):
            return prompt
        if len(prompt) + more_tokens <= self._max_length:
            return None
        needs = f"{len(prompt)} tokens" + (f" and {more_tokens} more for the output" if more_tokens else "")
        return f"it has {needs}, and engine.max_length is {self._max_length}; shorten it"

    def _continuation(self, given: Any, prompt: Prompt | str, continuation: Any) -> Prompt | str:
        alone = self.reader.read([continuation], False, allow_empty=True)[0][0]
        if not isinstance(continuation, str) or isinstance(alone, str) or self._has_encoder:
            return alone
        if isinstance(prompt, str) or len(prompt) > self._max_length:  # it is refused anyway
            return alone
        before = given if isinstance(given, str) else prompt.token_ids
        tokens = joins.continuation(self._tokenizer, before, continuation)
        if tokens is None:
            return (
                "it starts inside one of the tokenizer's tokens, and has no tokens of its own; "
                "split the text where a word starts, or give token ids"
            )
        return self.reader.check(Prompt(tokens))

    def _unscorable(self, prompt: Prompt | str, continuation: Prompt | str | None) -> str | None:
        if isinstance(continuation, str):
            return f"in its continuation, {continuation}"
        if isinstance(prompt, str):
            return prompt
        scored = prompt if continuation is None else continuation
        if scored.embeddings is not None or (prompt.embeddings is not None and self.prepared.reason):
            return "embeddings cannot be scored; give text or token ids"
        if scored.inputs:
            return "a processor's output can be only the prompt; give the text to score as continuations"
        if (token := max(scored.token_ids[continuation is None :], default=0)) >= (width := self.prepared.logit_width):
            return f"the model predicts only ids below {width}, so {token} has no score; leave it out"
        if self._has_encoder and (cause := self.fault(scored, 0)):
            return f"in its continuation, {cause}"
        return self._input_fault(prompt, 0 if continuation is None or self._has_encoder else len(continuation))

    @staticmethod
    def _good(prompts: Sequence[Prompt | str]) -> list[Prompt]:
        return [prompt for prompt in prompts if isinstance(prompt, Prompt)]

    def require_head(self) -> None:
        if not self._model.can_generate():
            raise UnsupportedModelError(
                f"{type(self._model).__name__} has no language-model head. Use engine.embed or engine.classify."
            )
