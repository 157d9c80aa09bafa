"""The engine's public methods."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from regraft.adapter.lora import base_of
from regraft.adapter.lora_files import read_lora
from regraft.adapter.own_model import outer_additions, require_idle_outer_modules
from regraft.engine import chat
from regraft.engine.call import Call, before_looking, prepared
from regraft.engine.intake import Intake
from regraft.engine.loop import Loop
from regraft.engine.options import Options
from regraft.engine.parallel.loop import RanksLoop
from regraft.engine.prompts import Prompt
from regraft.engine.report import Report, Stats, html_table, report_on
from regraft.engine.requests import Generating, Request
from regraft.engine.results import Completion, Piece
from regraft.engine.runner import Row
from regraft.engine.sampling import Sampling
from regraft.engine.settings import Defaults
from regraft.errors import RequestError

Samplings = Sampling | Sequence[Sampling] | None


def _result(request: Request) -> Any:
    return request.result()


def _as_piece(item: Piece | Generating) -> Any:
    return item if isinstance(item, Piece) else item.last_piece()


class Engine:
    """A model that is ready to run. Make one with `regraft.load`, `regraft.wrap` or `regraft.patch`.

    Its methods may be called from several threads at once, and the calls then share batches. Wherever there is a
    `sampling` argument, its fields may also be given as keywords. `progress` shows a bar; by default there is one
    for several prompts.

    Attributes:
        tokenizer: The tokenizer, or None.
        partial_results: What the last interrupted or failed call had finished, in order.
    """

    def __init__(self, model: Any, tokenizer: Any, options: Options, owned: bool) -> None:
        self.tokenizer = tokenizer
        self.partial_results: list[Any] = []
        self._name = model.name_or_path or type(model).__name__
        self._defaults: tuple[Any, Any, Defaults] | None = None
        self._model = model
        self._outer_checked: tuple = ()
        self._loop = (Loop if options.ranks == 1 else RanksLoop)(base_of(model), options, owned)

    @property
    def model(self) -> Any:
        """The transformers model; None once the engine is closed."""
        return None if self._loop.model is None else self._model

    @property
    def max_length(self) -> int:
        """The most tokens of prompt and output together."""
        return self._loop.runner.max_length

    @property
    def report(self) -> Report:
        return report_on(self._loop.runner)

    @property
    def stats(self) -> Stats:
        self._loop.tidy()
        runner = None if self.model is None else self._loop.runner
        pages, states = (runner.pages_in_use, runner.states_in_use) if runner else (0, 0)
        return Stats(pages_in_use=pages, states_in_use=states, **dataclasses.asdict(self._loop.counters))

    @property
    def rows(self) -> list[Row]:
        """Inside a forward hook: the `(index, position)` of each row, where `index` is the prompt's in its call."""
        return self._loop.rows()

    def generate(
        self,
        prompts: Any,
        sampling: Samplings = None,
        *,
        progress: bool | None = None,
        add_special_tokens: bool = True,
        **fields: Any,
    ) -> Any:
        """A Completion for one prompt; for many, or with `num_return_sequences`, a list in order."""
        requests, single = self._generating(prompts, sampling, add_special_tokens, fields)
        results = self._finish(requests, progress)
        return results[0] if single else results

    async def agenerate(
        self,
        prompts: Any,
        sampling: Samplings = None,
        *,
        progress: bool = False,
        add_special_tokens: bool = True,
        **fields: Any,
    ) -> Any:
        """`generate` for asyncio. Cancelling it frees its requests."""
        work = functools.partial(self._generating, prompts, sampling, add_special_tokens, fields)
        requests, single = await prepared(self._loop, work)
        try:
            async for _ in Call(self._loop, requests, progress):
                pass
        except BaseException:
            self._abandon(requests, _result)
            raise
        return requests[0].result() if single else [request.result() for request in requests]

    def chat(
        self,
        messages: Any,
        sampling: Samplings = None,
        *,
        tools: Sequence[Any] | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        **fields: Any,
    ) -> Any:
        """`generate` for one conversation or many, through the tokenizer's template. Completions have a `message`."""
        intake = self._intake()
        prompts, single = self._render(intake, messages, tools, continue_final_message, chat_template_kwargs)
        requests, sampled = intake.generating(prompts, sampling, fields)
        results = self._finish(requests, progress, lambda each: chat.with_message(self.tokenizer, each.result(), tools))
        return results[0] if single and not sampled else results

    def stream(self, prompt: Any, sampling: Sampling | None = None, **fields: Any) -> Iterator[Piece]:
        """The output for one prompt or conversation, piece by piece. It also takes the keywords of `chat`."""
        call, finish = self._streaming(prompt, sampling, **fields)

        def pieces() -> Iterator[Piece]:
            with contextlib.closing(iter(call)) as items:  # type: ignore[type-var]
                yield from map(finish, items)

        return pieces()

    def astream(self, prompt: Any, sampling: Sampling | None = None, **fields: Any) -> AsyncIterator[Piece]:
        """`stream` for asyncio."""
        given = list(prompt) if type(prompt) is list or isinstance(prompt, Iterator) else prompt  # it may be read twice
        work = before_looking(self._loop, functools.partial(self._streaming, given, sampling, **fields))

        async def pieces() -> AsyncIterator[Piece]:
            call, finish = await prepared(self._loop, work)
            async with contextlib.aclosing(aiter(call)) as items:  # type: ignore[type-var]
                async for item in items:
                    yield finish(item)

        return pieces()

    def as_completed(
        self,
        prompts: Any,
        sampling: Samplings = None,
        *,
        progress: bool = False,
        add_special_tokens: bool = True,
        **fields: Any,
    ) -> Iterator[Completion]:
        """Completions as they finish; each one's `index` names its prompt."""
        call = Call(self._loop, self._generating(prompts, sampling, add_special_tokens, fields)[0], progress)

        def completions() -> Iterator[Completion]:
            with contextlib.closing(iter(call)) as requests:  # type: ignore[type-var]
                yield from map(_result, requests)

        return completions()

    def score(
        self,
        prompts: Any,
        continuations: Any = None,
        *,
        adapter: str | None = None,
        progress: bool | None = None,
        add_special_tokens: bool = True,
    ) -> Any:
        """A Score for each continuation after its prompt, or with none for each prompt's tokens after the first."""
        intake = self._intake()
        requests, single = intake.scoring(prompts, continuations, add_special_tokens)
        for request in requests:
            request.adapter = intake.adapter(adapter)
        results = self._finish(requests, progress)
        return results[0] if single else results

    def embed(
        self,
        prompts: Any,
        pooling: Literal["mean", "first", "last"] | None,
        *,
        progress: bool | None = None,
        add_special_tokens: bool = True,
    ) -> Tensor | list[Tensor]:
        """The last hidden states, float32 and unnormalised: [prompts, hidden], or unpooled a [tokens, hidden] each."""
        results = self._finish(self._intake().embedding(prompts, pooling, add_special_tokens), progress)
        if pooling is None:
            return results
        return torch.stack(results) if results else torch.empty(0, self._loop.runner.adapted.embedding_width).float()

    def load_adapter(self, path: str | os.PathLike, adapter_name: str) -> None:
        """Read a LoRA adapter from a PEFT folder or the Hub. `Sampling(adapter=adapter_name)` then picks it."""
        if not isinstance(adapter_name, str) or not adapter_name:
            raise ValueError(f"adapter_name must be a string that is not empty, not {adapter_name!r}")
        self._loop.load_adapter(adapter_name, read_lora(path))

    def refresh(self) -> None:
        """Take up the model as it is now. Calls do that by themselves, unless the engine is `frozen`."""
        self._loop.prepare(force=True)

    def release(self) -> None:
        """Give the cache's memory back until the next call."""
        self._loop.release()

    def close(self) -> None:
        """Give all memory back. The engine cannot be used afterwards."""
        self._loop.close()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.model is None:
            return f"Engine({self._name!r}, closed)"
        return f"Engine({self._name!r}, mode={self.report.mode!r}, max_length={self.max_length})"

    def _repr_html_(self) -> str:
        if self.model is None:
            return html_table(f"regraft engine: {self._name} (closed)", [])
        adapted = self._loop.runner.adapted
        runs_in = f"{str(adapted.dtype).removeprefix('torch.')} on {adapted.backend.device}"
        lines = [("model", f"{type(self.model).__name__}, {runs_in}"), ("max_length", f"{self.max_length:,}")]
        return html_table(f"regraft engine: {self._name}", lines + self.report.lines())

    def _intake(self) -> Intake:
        base = base_of(self._model)  # it refuses some kinds of PEFT adapter, which may have been added since
        runner = self._loop.prepare()
        if (added := outer_additions(self._model, base)) and self._outer_checked != (added, self._loop.builds):
            require_idle_outer_modules(self._model, base, runner.adapted.probe_ids())
            self._outer_checked = added, self._loop.builds
        config, known = getattr(self.model, "generation_config", None), self._defaults
        if known is None or known[0] is not config or known[1] is not self.tokenizer:
            known = self._defaults = (
                config,
                self.tokenizer,
                Defaults(config, self.tokenizer, runner.adapted.logit_width),
            )
        return Intake(runner, self.model, self.tokenizer, known[2])

    def _generating(
        self, prompts: Any, sampling: Samplings, add_special_tokens: bool, fields: dict[str, Any]
    ) -> tuple[list[Generating], bool]:
        """The requests, and whether the result is a single Completion."""
        intake = self._intake()
        read, single = intake.reader.read(prompts, add_special_tokens)
        requests, sampled = intake.generating(read, sampling, fields)
        return requests, single and not sampled

    def _render(
        self, intake: Intake, messages: Any, tools: Any, continues: bool | None, arguments: Any
    ) -> tuple[list[Prompt | str], bool]:
        options = {"tools": tools, "continue_final_message": continues, "chat_template_kwargs": arguments}
        prompts, single = chat.render(self.tokenizer, messages, **options, max_length=intake.reader.max_length)
        return [intake.reader.check(prompt) for prompt in prompts], single

    def _streaming(
        self,
        prompt: Any,
        sampling: Sampling | None,
        *,
        add_special_tokens: bool = True,
        tools: Any = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Any = None,
        **fields: Any,
    ) -> tuple[Call, Callable[[Any], Piece]]:
        intake, finish = self._intake(), _as_piece
        if chat.is_conversation(prompt):
            prompts, _ = self._render(intake, prompt, tools, continue_final_message, chat_template_kwargs)
            finish = functools.partial(_as_chat_piece, self.tokenizer, tools)
        elif tools or continue_final_message or chat_template_kwargs:
            raise RequestError("tools and template arguments apply only to a conversation. Give a list of messages.")
        else:
            prompts, _ = intake.reader.read(prompt, add_special_tokens)
        requests, _ = intake.generating(prompts, sampling, fields, streaming=True)
        if len(requests) != 1:
            raise RequestError(f"A stream has one output, and this has {len(requests)}. Use engine.as_completed.")
        return Call(self._loop, requests), finish

    def _finish(
        self, requests: Sequence[Request], progress: bool | None, result: Callable[[Request], Any] = _result
    ) -> list[Any]:
        try:
            for _ in Call(self._loop, requests, len(requests) > 1 if progress is None else progress):
                pass
            return [result(request) for request in requests]
        except BaseException:
            self._abandon(requests, result)
            raise

    def _abandon(self, requests: Sequence[Request], result: Callable[[Request], Any]) -> None:
        self._loop.withdraw(requests)
        self.partial_results = [result(request) for request in requests if request.complete and not request.error]


def _as_chat_piece(tokenizer: Any, tools: Any, item: Piece | Generating) -> Piece:
    piece = _as_piece(item)
    if piece.completion is None:
        return piece
    return dataclasses.replace(piece, completion=chat.with_message(tokenizer, piece.completion, tools))
