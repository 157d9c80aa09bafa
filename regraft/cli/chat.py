"""`regraft chat`: a conversation in the terminal."""

import contextlib
import dataclasses
import sys
from typing import Any

from regraft.cli.messages import explain, note, show
from regraft.cli.options import Decoding, Loading
from regraft.engine.engine import Engine
from regraft.errors import RequestError
from regraft.sampling.parameters import Sampling
from regraft.text.chat import render

_HELP = (
    "/clear forgets the conversation, /exit or Ctrl-D leaves, Ctrl-C stops a reply, \\ at a line's end continues it."
)


def run(model: str, system: str | None, decoding: Decoding, loading: Loading) -> int:
    sampling, interactive, failed = decoding.sampling(), sys.stdin.isatty(), False
    opening = [] if system is None else [{"role": "system", "content": system}]
    with loading.engine(model) as engine:
        render(engine.tokenizer, [])  # refuses a model with no template before anything is typed
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  gives `input` editing and history
            note(_HELP)
        history = opening
        while (text := _read_message(interactive)) is not None and text.strip() != "/exit":
            if text.strip() == "/clear":
                history = opening
            elif text.strip() == "/help":
                note(_HELP)
            elif text.strip():
                asked = [*history, {"role": "user", "content": text}]
                try:
                    history = [*asked, _reply(engine, asked, sampling, interactive)]
                except RequestError as error:
                    failed = True
                    note(f"Error: {explain(error)} /clear starts a new conversation.")
    return int(failed and not interactive)


def _read_message(interactive: bool) -> str | None:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if interactive else "").removesuffix("\r").lstrip("\ufeff")
        except EOFError:
            show("\n" if interactive else "")
            return "\n".join(lines) or None
        if not line.endswith("\\"):
            return "\n".join([*lines, line])
        lines.append(line[:-1])


def _reply(engine: Engine, messages: list[Any], sampling: Sampling, interactive: bool) -> dict[str, Any]:
    """Prints the reply as it comes. What was printed before Ctrl-C stays in the conversation."""
    if sampling.seed is not None:  # or every reply would draw the same random numbers
        sampling = dataclasses.replace(sampling, seed=sampling.seed + len(messages))
    text, message = "", None
    try:
        with contextlib.closing(engine.stream(messages, sampling)) as pieces:  # type: ignore[type-var]
            for piece in pieces:
                text += piece.text
                show(piece.text)
                message = piece.completion and piece.completion.message
    except KeyboardInterrupt:
        if not interactive:
            raise
    show("\n\n" if interactive else "\n")
    return message or {"role": "assistant", "content": text}
