"""The engine's public methods."""

# A string is also a sequence of strings, and an empty list one of ids. The first overload that fits is the right one.
# mypy: disable-error-code="overload-overlap"

import dataclasses
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from regraft.adapter.check.own_model import outer_additions, require_idle_outer_modules
from regraft.adapter.lora.files import LoraFile, read_lora
from regraft.adapter.lora.modules import base_of
from regraft.engine import exports
from regraft.engine import keywords as kw
from regraft.engine.classifying import Classification
from regraft.engine.embedding import Default, SentenceCall, SentenceEncoder, cut_requests
from regraft.engine.exports import Origin
from regraft.engine.lifecycle import Lifecycle
from regraft.engine.loop import Loop
from regraft.engine.ranks_lifecycle import RanksLifecycle
from regraft.engine.ranks_loop import RanksLoop
from regraft.engine.reducing import StatesRequest, reduced
from regraft.engine.report import Report, Stats, html_table, report_on
from regraft.engine.request_builder import RequestBuilder
from regraft.engine.scoring import cut_to_fit
from regraft.engine.submission import Submission, before_looking, in_background
from regraft.errors import RequestError, UnsupportedModelError
from regraft.options import EngineOptions, Mtp, ProposerWeights
from regraft.runtime.requests import Request, Row
from regraft.runtime.stepper import Stepper
from regraft.sampling.parameters import Sampling
from regraft.sampling.resolution import SamplingDefaults
from regraft.text.results import Completion, Piece, Score
from regraft.text.truncation import TextReader, Truncation, limit_of

_Result = TypeVar("_Result")


def _shows(progress: bool | None, count: int) -> bool:
    return count > 1 if progress is None else progress


class Engine:
    """A model that is ready to run. Make one with `regraft.load`, `regraft.wrap` or `regraft.patch`.

    Its methods may be called from several threads at once, and the calls then share batches. Wherever there is a
    `sampling` argument, its fields may also be given as keywords. `progress` shows a bar; by default there is one
    for several prompts. `add_special_tokens=False` keeps the tokenizer from adding its own to text.

    Attributes:
        tokenizer: The tokenizer, or None.
        processor: The processor of a model that reads pictures or sound, or None.
        partial_results: What the last interrupted or failed call had finished, in order.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        options: EngineOptions,
        owned: bool,
        processor: Any = None,
        origin: Origin | None = None,
    ) -> None:
        self.tokenizer, self.processor, self._origin = tokenizer, processor, origin
        self._checkpoint = origin.checkpoint if origin else None
        self.partial_results: list[Any] = []
        self._name = model.name_or_path or type(model).__name__
        self._defaults: tuple[Any, Any, SamplingDefaults] | None = None
        self._model = model
        self._outer_checked: tuple = ()
        self._sentences: SentenceEncoder | None = None
        if isinstance(options.speculation, Mtp):
            options.speculation.checkpoint = self._checkpoint
        elif isinstance(options.speculation, ProposerWeights) and self._checkpoint:
            options.speculation.access.update(self._checkpoint.access)
        given = base_of(model), options.with_tokenized_calibration(tokenizer), owned
        self._loop = Loop(Lifecycle(*given)) if options.ranks == 1 else RanksLoop(RanksLifecycle(*given))

    @property
    def model(self) -> Any:
        """The transformers model; None once the engine is closed."""
        return None if self._loop.lifecycle.model is None else self._model

    @property
    def options(self) -> EngineOptions:
        """The options that the engine was made with."""
        return self._loop.lifecycle.options

    @property
    def adapters(self) -> list[str]:
        """The names of the adapters that `load_adapter` has loaded."""
        return list(self._loop.lifecycle.adapters)

    @property
    def max_length(self) -> int:
        """The most tokens of prompt and output together."""
        return self._loop.stepper.max_length

    @property
    def max_requests(self) -> int:
        """The most requests that run at once."""
        return self._loop.stepper.max_requests

    @property
    def report(self) -> Report:
        """How the model is being run."""
        return report_on(self._loop.stepper)

    @property
    def stats(self) -> Stats:
        """The cache's use now, and totals since the engine was made."""
        self._loop.tidy()
        stepper, pages, states = self._loop.lifecycle.stepper, 0, 0
        if isinstance(stepper, Stepper):
            pages, states = stepper.scheduler.cache.pages_in_use, stepper.scheduler.cache.states_in_use
        return Stats(pages_in_use=pages, states_in_use=states, **dataclasses.asdict(self._loop.counters))

    @property
    def rows(self) -> list[Row]:
        """Inside a forward hook: the `(index, position)` of each row, where `index` is the prompt's in its call."""
        return self._loop.rows()

    @property
    def is_in_step(self) -> bool:
        """Whether the caller is a hook or a processor that this engine runs, and so cannot call it."""
        return self._loop.is_nested

    @overload
    def generate(
        self, prompts: kw.OnePrompt, sampling: kw.Samplings = None, **fields: Unpack[kw.GenerateArgs]
    ) -> Completion: ...
    @overload
    def generate(self, prompts: kw.Arrays, sampling: kw.Samplings = None, **fields: Unpack[kw.GenerateArgs]) -> Any: ...
    @overload
    def generate(
        self, prompts: kw.Prompts, sampling: kw.Samplings = None, **fields: Unpack[kw.SamplesArgs]
    ) -> list[Completion]: ...
    def generate(self, prompts: Any, sampling: Any = None, *, progress: bool | None = None, **fields: Any) -> Any:
        """A Completion for one prompt; for many, or with `num_return_sequences`, a list in order."""
        return self._finish(*self.request_builder().generate(prompts, sampling, **fields), progress)

    @overload
    async def agenerate(
        self, prompts: kw.OnePrompt, sampling: kw.Samplings = None, **fields: Unpack[kw.GenerateArgs]
    ) -> Completion: ...
    @overload
    async def agenerate(
        self, prompts: kw.Arrays, sampling: kw.Samplings = None, **fields: Unpack[kw.GenerateArgs]
    ) -> Any: ...
    @overload
    async def agenerate(
        self, prompts: kw.Prompts, sampling: kw.Samplings = None, **fields: Unpack[kw.SamplesArgs]
    ) -> list[Completion]: ...
    async def agenerate(self, prompts: Any, sampling: Any = None, *, progress: Any = False, **fields: Any) -> Any:
        """`generate` for asyncio. Cancelling it frees its requests."""
        return await self._afinish(lambda: self.request_builder().generate(prompts, sampling, **fields), progress)

    @overload
    def chat(
        self, messages: kw.Conversation, sampling: kw.Samplings = None, **fields: Unpack[kw.ChatArgs]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: kw.Conversations, sampling: kw.Samplings = None, **fields: Unpack[kw.ChatSamplesArgs]
    ) -> list[Completion]: ...
    def chat(self, messages: Any, sampling: Any = None, *, progress: bool | None = None, **fields: Any) -> Any:
        """`generate` for one conversation or many, through the tokenizer's template. Completions have a `message`."""
        return self._finish(*self.request_builder().chat(messages, sampling, **fields), progress)

    @overload
    async def achat(
        self, messages: kw.Conversation, sampling: kw.Samplings = None, **fields: Unpack[kw.ChatArgs]
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: kw.Conversations, sampling: kw.Samplings = None, **fields: Unpack[kw.ChatSamplesArgs]
    ) -> list[Completion]: ...
    async def achat(self, messages: Any, sampling: Any = None, *, progress: Any = False, **fields: Any) -> Any:
        """`chat` for asyncio. Cancelling it frees its requests."""
        return await self._afinish(lambda: self.request_builder().chat(messages, sampling, **fields), progress)

    def stream(
        self, prompt: kw.Streamed, sampling: Sampling | None = None, **fields: Unpack[kw.StreamArgs]
    ) -> Iterator[Piece]:
        """The output for one prompt or conversation, piece by piece. It also takes the keywords of `chat`."""
        request = self.request_builder().stream(prompt, sampling, **fields)

        def pieces() -> Iterator[Piece]:
            with self._submit([request]) as submission:
                for _, piece in submission:
                    yield piece or request.last_piece()

        return pieces()

    def astream(
        self, prompt: kw.Streamed, sampling: Sampling | None = None, **fields: Unpack[kw.StreamArgs]
    ) -> AsyncIterator[Piece]:
        """`stream` for asyncio."""
        given = list(prompt) if type(prompt) is list or isinstance(prompt, Iterator) else prompt  # it may be read twice
        work = before_looking(self._loop, lambda: self.request_builder().stream(given, sampling, **fields))

        async def pieces() -> AsyncIterator[Piece]:
            request = await in_background(self._loop, work)
            with self._submit([request]) as submission:
                async for _, piece in submission:
                    yield piece or request.last_piece()

        return pieces()

    def as_completed(
        self, prompts: kw.Prompts, sampling: kw.Samplings = None, **fields: Unpack[kw.SamplesArgs]
    ) -> Iterator[Completion]:
        """Completions as they finish; each one's `index` names its prompt."""
        progress = bool(fields.pop("progress", False))
        requests, _ = self.request_builder().generate(prompts, sampling, **fields)

        def completions() -> Iterator[Completion]:
            with self._submit(requests, progress=progress) as submission:
                for request, _ in submission:
                    yield request.result()

        return completions()

    @overload
    def score(
        self, prompts: kw.OnePrompt, continuations: kw.OnePrompt | None = None, **fields: Unpack[kw.ScoreArgs]
    ) -> Score: ...
    @overload
    def score(
        self, prompts: kw.Arrays, continuations: kw.Prompts | None = None, **fields: Unpack[kw.ScoreArgs]
    ) -> Any: ...
    @overload
    def score(
        self, prompts: kw.Prompts, continuations: kw.Prompts | None = None, **fields: Unpack[kw.ScoreArgs]
    ) -> list[Score]: ...
    def score(
        self,
        prompts: Any,
        continuations: Any = None,
        *,
        truncation: Any = None,
        progress: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """A Score for each continuation after its prompt, or with none for each prompt's tokens after the first."""
        builder = self.request_builder()
        reader = self._text_reader(builder, truncation, keywords.get("add_special_tokens", True))
        if reader.truncation is None:
            return self._finish(*builder.score(prompts, continuations, **keywords), progress)
        builder.require_head()
        cut, ends, single = cut_to_fit(reader, prompts, continuations, self.model.config.is_encoder_decoder)
        return self._finish(builder.score(cut, ends, **keywords)[0], single, progress)

    @overload
    def embed(self, prompts: kw.Prompts, **fields: Unpack[kw.SentenceArgs]) -> Tensor: ...
    @overload
    def embed(self, prompts: kw.Prompts, pooling: None, **fields: Unpack[kw.EmbedArgs]) -> list[Tensor]: ...
    @overload
    def embed(
        self, prompts: kw.Prompts, pooling: Literal["mean", "first", "last"], **fields: Unpack[kw.EmbedArgs]
    ) -> Tensor: ...
    def embed(
        self,
        prompts: Any,
        pooling: Any = Default.AS_SAVED,
        *,
        normalize: bool | None = None,
        truncation: Any = None,
        prompt_name: str | None = None,
        progress: bool | None = None,
        add_special_tokens: bool = True,
    ) -> Any:
        """Vectors in float32: [prompts, width], or with `pooling=None` each prompt's hidden states [tokens, hidden].

        With no `pooling`, the checkpoint's sentence-transformers files say how texts are cut, pooled and normalised.
        """
        if not isinstance(normalize, bool | None):
            raise RequestError(f"normalize must be True or False, not {normalize!r}.")
        builder, width = self.request_builder(), self._loop.stepper.prepared.embedding_width
        if pooling is Default.AS_SAVED:
            encoder = self._sentences = self._sentences or SentenceEncoder(base_of(self.model), self._checkpoint)
            call = SentenceCall(encoder, builder, self.tokenizer, normalize)
            requests = call.requests(prompts, truncation, prompt_name, add_special_tokens)
            results = self._reduce(requests, call.reduce, progress)
            return torch.stack(results) if results else call.finish(torch.empty(0, width * len(call.modes)).float())
        if prompt_name is not None:
            raise RequestError("prompt_name is for the checkpoint's own way to embed. Leave pooling out.")
        if (reader := self._text_reader(builder, truncation, add_special_tokens)).truncation:
            results = self._finish(cut_requests(builder, reader, prompts, pooling), False, progress)
        else:
            results = self._finish(builder.embed(prompts, pooling, add_special_tokens), False, progress)
        results = [functional.normalize(each, dim=-1) for each in results] if normalize else results
        if pooling is None:
            return results
        return torch.stack(results) if results else torch.empty(0, width).float()

    def classify(
        self,
        prompts: kw.Prompts,
        *,
        truncation: kw.Truncation = None,
        progress: bool | None = None,
        add_special_tokens: bool = True,
    ) -> Any:
        """The head's logits in float32: [prompts, labels], or from a token classifier a [tokens, labels] for each.

        A pair of texts is `{"text": ..., "text_pair": ...}`.
        """
        if self.options.ranks > 1:
            raise UnsupportedModelError("classify runs on one rank. Give each rank an engine of its own.")
        builder = self.request_builder()
        reader = self._text_reader(builder, truncation, add_special_tokens)
        call = Classification(builder, base_of(self.model), reader, prompts, self.between_steps)
        if call.runs_in_steps:
            return call.gathered(self._reduce(call.requests(), call.reduce, progress))
        count = len(call.prompts)
        with tqdm(call.on_own_code(), total=count, unit="prompt", disable=not _shows(progress, count)) as results:
            return call.gathered(self._collect(results))

    def request_builder(self) -> RequestBuilder:
        """Takes up what has changed in the model, and gives the object that turns arguments into requests."""
        base = base_of(self._model)  # it refuses some kinds of PEFT adapter, which may have been added since
        stepper, builds = self._loop.prepare(), self._loop.lifecycle.builds
        if (added := outer_additions(self._model, base)) and self._outer_checked != (added, builds):
            require_idle_outer_modules(self._model, base, stepper.prepared.probe_ids())
            self._outer_checked = added, builds
        config, known = getattr(self.model, "generation_config", None), self._defaults
        if known is None or known[0] is not config or known[1] is not self.tokenizer:
            defaults = SamplingDefaults(config, self.tokenizer, stepper.prepared.logit_width)
            known = self._defaults = config, self.tokenizer, defaults
        return RequestBuilder(self._loop, stepper, self.model, self.tokenizer, self.processor, known[2])

    def submit(
        self, requests: Iterable[Request] = (), *, progress: bool = False, look_for_changes: bool = True
    ) -> Submission:
        """Hands requests from `request_builder` to the engine. Every other method, and every client, goes this way.

        A caller that has only just made its builder, and not touched the model since, can spare the look for changes.
        """
        if look_for_changes:
            self._loop.prepare()
        submission = Submission(self._loop, progress)
        if requests:
            submission.add(requests)
        return submission

    _submit = functools.partialmethod(submit, look_for_changes=False)

    def step(self) -> None:
        """Runs one step for all submissions, unless another thread is running one. Errors go to the requests."""
        self._loop.advance(lambda: False)

    def between_steps(self, work: Callable[[], _Result]) -> _Result:
        """The result of `work`, which runs while no step or update does, with gradients and autocast off."""
        return self._loop.between_steps(work)

    def describe_step(self) -> str:
        """The recorded, fused step as text. Raises UnsupportedModelError, with the reason, if there is none."""
        stepper, lines = self._loop.prepare(), list[str]()
        if (reason := report_on(stepper).replay_reason) or not isinstance(stepper, Stepper):
            raise UnsupportedModelError(f"There is no recorded step to show: {reason}.")
        self._loop.exclusively(lambda: lines.extend(stepper.executor.listing()))  # it may have to record again
        return "\n".join(lines)

    def load_adapter(
        self,
        path: str | os.PathLike,
        adapter_name: str,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
    ) -> None:
        """Read a LoRA adapter from a PEFT folder or the Hub. `Sampling(adapter=adapter_name)` then picks it."""
        if not isinstance(adapter_name, str) or not adapter_name:
            raise ValueError(f"adapter_name must be a string that is not empty, not {adapter_name!r}")
        self._loop.set_adapter(adapter_name, read_lora(path, revision, token, subfolder))

    def unload_adapter(self, adapter_name: str) -> None:
        """Free an adapter from `load_adapter`. Requests that still need it end with a RequestError."""
        if adapter_name not in self.adapters:
            raise ValueError(f"There is no adapter {adapter_name!r} to unload; engine.adapters is {self.adapters}")
        self._loop.set_adapter(adapter_name, None)

    def save_pretrained(self, folder: str | os.PathLike, *, max_shard_size: int | str = "2GB") -> None:
        """Write the model, quantised if it is, with its tokenizer and processor. transformers loads it too."""
        exports.save(self._loop, self._model, (self.tokenizer, self.processor), self._origin, folder, max_shard_size)

    def refresh(self) -> None:
        """Take up the changes to a `frozen` model. Any other engine does that in each call, and is rebuilt by this."""
        self._loop.prepare(force=True, rebuild=not self.options.frozen)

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

    def __reduce__(self) -> tuple:
        """`datasets.map` hashes this, to know whether its cache still holds."""
        return exports.pickled(self._loop, type(self), self._model, (self.tokenizer, self.processor), self._origin)

    def __setstate__(self, adapters: dict[str, LoraFile]) -> None:
        for name, adapter in adapters.items():
            self._loop.set_adapter(name, adapter)

    def __repr__(self) -> str:
        if self._loop.lifecycle.stepper is None:
            return f"Engine({self._name!r}, {'closed' if self.model is None else 'not built'})"
        return f"Engine({self._name!r}, mode={self.report.mode!r}, max_length={self.max_length})"

    def _repr_html_(self) -> str:
        if self._loop.lifecycle.stepper is None:
            return html_table(f"regraft engine: {self._name} ({'closed' if self.model is None else 'not built'})", [])
        prepared = self._loop.stepper.prepared
        runs_in = f"{str(prepared.dtype).removeprefix('torch.')} on {prepared.backend.device}"
        lines = [("model", f"{type(self.model).__name__}, {runs_in}"), ("max_length", f"{self.max_length:,}")]
        return html_table(f"regraft engine: {self._name}", lines + self.report.lines())

    def _finish(self, requests: Sequence[Request], single: bool, progress: bool | None) -> Any:
        submission = self._submit(progress=_shows(progress, len(requests)))
        try:  # not `with`, whose way out Ctrl-C could cut short
            submission.add(requests)
            results = {request: request.result() for request, _ in submission}
            submission.close()
            return results[requests[0]] if single else [results[request] for request in requests]
        except BaseException:
            self._abandon(submission, requests)
            raise

    async def _afinish(self, build: Callable[[], tuple[Sequence[Request], bool]], progress: Any) -> Any:
        requests, single = await in_background(self._loop, build)
        submission = self._submit(progress=bool(progress))
        try:
            submission.add(requests)
            results = {request: request.result() async for request, _ in submission}
            submission.close()
        except BaseException:
            self._abandon(submission, requests)
            raise
        return results[requests[0]] if single else [results[request] for request in requests]

    def _text_reader(self, builder: RequestBuilder, truncation: Any, add_special_tokens: bool) -> TextReader:
        cut = Truncation.of(truncation, self.tokenizer, limit_of(self.tokenizer, self.max_length))
        return TextReader(builder.reader, self.tokenizer, cut, add_special_tokens)

    def _reduce(self, requests: list[StatesRequest], reduce: Callable, progress: bool | None) -> list[Tensor]:
        submission = self._submit(progress=_shows(progress, len(requests)))
        try:
            results = self._collect(reduced(submission, requests, reduce))
            submission.close()
            return results
        except BaseException:
            submission.close()
            raise

    def _collect(self, indexed: Iterable[tuple[int, Tensor]]) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        try:
            results.update(indexed)
        except BaseException:
            self.partial_results = [results[index] for index in sorted(results)]
            raise
        return [results[index] for index in range(len(results))]

    def _abandon(self, submission: Submission, requests: Sequence[Request]) -> None:
        submission.close()
        self.partial_results = [request.result() for request in requests if request.complete and not request.error]
