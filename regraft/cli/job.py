"""Runs a file of prompts to a file of results."""

import dataclasses
import functools
import hashlib
import json
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from regraft.cli.feed import feed
from regraft.cli.fingerprint import Fingerprint
from regraft.cli.messages import CommandError, UsageError, explain, note
from regraft.cli.options import Loading
from regraft.cli.prompt_entry import Entry, ignored_key
from regraft.cli.prompt_file import PromptFile, open_prompts
from regraft.cli.result_file import ResultFile, open_results, was_begun_by_0_1
from regraft.engine.engine import Engine
from regraft.engine.request_builder import RequestBuilder
from regraft.errors import RequestError
from regraft.runtime.requests import GenerateRequest
from regraft.sampling.parameters import Sampling, given_fields, per_prompt
from regraft.text import chat

_BLANK, _DONE = 0, 1  # in place of the digest of a line that is still to run


def conversation(text: str, system: str | None) -> list[dict[str, str]]:
    messages = [("system", system), ("user", text)]
    return [{"role": role, "content": content} for role, content in messages if content is not None]


def _digest(value: Any) -> int:
    """64 bits, of which the highest is set."""
    data = json.dumps(value, sort_keys=True).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) | 1 << 63


class Job:
    """One run of `regraft generate --input`. It resumes only an output that the same model and options made.

    A result's digest is LINE-OPTIONS-CHECKPOINT. One that is only LINE-OPTIONS has the revision among its options.
    """

    def __init__(self, model: str, loading: Loading, sampling: Sampling, as_chat: bool, system: str | None) -> None:
        self._model, self._loading = model, loading
        self._sampling, self._as_chat, self._system = sampling, as_chat, system
        self._mark, self._short_mark = self._options_mark(None), self._options_mark(loading.revision)
        self._lines = array("Q", [_BLANK])  # by number; all that grows with the input
        self._failed = 0

    def run(self, source: str, layout: str, encoding: str | None, output: Path | None) -> int:
        if output and output.is_file() and os.path.isfile(source) and output.samefile(source):
            raise UsageError("--output is the same file as --input. Choose another.")
        with open_prompts(source, layout, encoding, was_begun_by_0_1(output)) as prompts:
            total = self._survey(prompts)
            with open_results(output) as results:
                done = self._resume(prompts, results)
                if done == total:
                    note(f"Nothing to do: {results.name} has all {total:,} results.")
                    return 0
                if done:
                    note(f"Resuming: {results.name} has {done:,} of {total:,} results.")
                fingerprint = self._fingerprint
                with self._loading.engine(self._model) as engine:
                    fingerprint.require_unchanged()
                    try:
                        self._work(engine, prompts, results, done, total)
                    except KeyboardInterrupt:
                        note("Interrupted." + (" Run the same command to resume." if output else ""))
                        raise
        if self._failed:
            raise CommandError(
                f"{self._failed:,} of {total:,} lines have no result. Mend them and run the same command again."
            )
        return 0

    def _options_mark(self, revision: str | None) -> str:
        name, file = self._model, self._loading.gguf_file
        if os.path.isfile(name):  # a GGUF file, which its folder and --gguf-file name too
            name, file = os.path.split(os.path.abspath(name))
        name = os.path.realpath(name) if os.path.isdir(name) else name
        name = name if file is None else f"{name}/{file}"
        model = [name, revision, self._loading.dtype, self._loading.quantization, self._loading.max_length]
        return f"{_digest([model, given_fields(self._sampling), self._as_chat, self._system]):x}"[-8:]

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        loading = self._loading
        return Fingerprint(self._model, loading.revision, loading.trust_remote_code, loading.gguf_file)

    def _survey(self, prompts: PromptFile) -> int:
        """Reads the whole input, so that a bad line shows before the model is loaded."""
        total, has_text = 0, False
        remark: CommandError | None = None
        for number, entry in prompts:
            if entry.get("tools") and not self._messages(entry):
                error = prompts.error(number, '"tools" need a conversation. Give "messages", or text with --chat.')
                if not prompts.as_in_0_1:
                    raise error
                remark = remark or error
            if remark is None and (cause := self._remark(prompts, entry)):
                remark = prompts.error(number, cause)
            has_text |= isinstance(entry.get("prompt"), str)
            self._lines.extend(_BLANK for _ in range(number - len(self._lines)))
            self._lines.append(_digest(entry))
            total += 1
        if not total:
            raise CommandError(f"{prompts.name} holds no prompts. Write one on each line.")
        if self._system is not None and not has_text and not prompts.as_in_0_1:
            raise UsageError(f'--system applies to text, and {prompts.name} has none. Put it in each "messages".')
        if prompts.as_in_0_1:
            note(
                f"Version 0.1.0 began this job, so {prompts.name} is read as it was then: line by line, with any keys."
            )
        if remark:
            note(f"A new job would stop at {remark}" if prompts.as_in_0_1 else str(remark))
        return total

    @staticmethod
    def _remark(prompts: PromptFile, entry: Entry) -> str | None:
        if prompts.as_in_0_1:
            return ignored_key(entry)
        if entry.get("choices") and "choices" not in (entry.get("sampling") or {}):
            return '"choices" is taken for your own data. To limit the output to them, put them in "sampling".'
        return None

    def _resume(self, prompts: PromptFile, results: ResultFile) -> int:
        done = unchecked = 0
        for number, digest in results.finished():
            of_line, mark, of_checkpoint, *_ = *digest.split("-"), "", ""
            expected = self._lines[number] if 0 < number < len(self._lines) else _BLANK
            if expected == _DONE:
                raise CommandError(f"{results.name} has two results for line {number}. Remove one.")
            if of_line != f"{expected:x}":
                raise CommandError(
                    f"{results.name} belongs to another input: its result for line {number} is not for that line of "
                    f"{prompts.name}. Choose another --output, or delete it to start again."
                )
            if mark != (self._mark if of_checkpoint else self._short_mark):
                raise CommandError(
                    f"{results.name} was made with another model or other options. "
                    "Repeat the command that made it, or choose another --output."
                )
            if of_checkpoint and of_checkpoint != self._fingerprint.digest:
                raise CommandError(
                    f"{results.name} was made with another model: the weights, adapter, config or tokenizer of "
                    f"{self._model} have changed since. {self._fingerprint.remedy(of_checkpoint)}, or choose another "
                    "--output."
                )
            self._lines[number] = _DONE
            done += 1
            unchecked += not of_checkpoint
        if unchecked:
            note(f"{unchecked:,} results in {results.name} name their model but not its weights, which are unchecked.")
        return done

    def _work(self, engine: Engine, prompts: PromptFile, results: ResultFile, done: int, total: int) -> None:
        builder = engine.request_builder()
        # What is wrong with every line is said once.
        builder.generate([0], self._sampling)
        if self._as_chat:
            chat.render(engine.tokenizer, [])
        tokens = 0
        with tqdm(total=total, initial=done, unit="prompt", smoothing=0, disable=None) as bar:
            for (number, entry), requests in feed(engine, self._waiting(builder, prompts)):
                if error := next((request.error for request in requests if request.error), None):
                    self._fail(prompts, number, error)
                    continue
                results.write(self._record(engine, number, entry, requests))
                tokens += sum(len(request.generation.token_ids) for request in requests)
                if elapsed := bar.format_dict["elapsed"]:
                    bar.set_postfix_str(f"{tokens / elapsed:,.0f} tokens/s", refresh=False)
                bar.update()

    def _waiting(
        self, builder: RequestBuilder, prompts: PromptFile
    ) -> Iterator[tuple[tuple[int, Entry], list[GenerateRequest]]]:
        for number, entry in prompts:
            if number >= len(self._lines) or self._lines[number] not in (_DONE, _digest(entry)):
                raise prompts.error(number, "it changed while the job ran. Run the same command again.")
            if self._lines[number] == _DONE:
                continue
            sampling = self._sampling
            if sampling.seed is not None:  # by line, so that a resumed job draws what an unbroken one would
                sampling = dataclasses.replace(sampling, seed=_digest([sampling.seed, number]))
            try:
                (sampling,), _ = per_prompt(sampling, entry.get("sampling") or {}, 1)
                if messages := self._messages(entry):
                    # A file of prompts may come from anyone, so it does not get to name files or URLs to read.
                    if medium := chat.medium_in(messages):
                        raise RequestError(f"{medium}; the command line reads only text. For media, use engine.chat.")
                    requests, _ = builder.chat(messages, sampling, tools=entry.get("tools"))
                else:
                    requests, _ = builder.generate([entry["prompt"]], sampling)
            except RequestError as error:
                self._fail(prompts, number, error)
            else:
                yield (number, entry), requests

    def _messages(self, entry: Entry) -> Any:
        if self._as_chat and isinstance(text := entry.get("prompt"), str):
            return conversation(text, self._system)
        return entry.get("messages")

    def _fail(self, prompts: PromptFile, number: int, error: Exception) -> None:
        self._failed += 1
        note(str(prompts.error(number, explain(error))))

    def _record(self, engine: Engine, number: int, entry: Entry, requests: list[GenerateRequest]) -> Entry:
        samples = []
        for request in requests:
            completion = request.result()
            sample = {"text": completion.text, "finish_reason": completion.finish_reason}
            sample |= {"prompt_tokens": len(completion.prompt_token_ids), "new_tokens": len(completion.token_ids)}
            if self._messages(entry):
                sample["message"] = completion.message
            if completion.logprobs is not None or engine.tokenizer is None:
                sample["token_ids"] = completion.token_ids
            sample |= {name: value for name in ("logprobs", "top_logprobs") if (value := getattr(completion, name))}
            samples.append(sample)
        # All samples share a line, so that a kill leaves all of them or none.
        body = {"samples": samples} if requests[0].generation.settings.num_return_sequences else samples[0]
        digest = f"{self._lines[number]:x}-{self._mark}-{self._fingerprint.digest}"
        return {"line": number, **body, "input": entry, "digest": digest}
