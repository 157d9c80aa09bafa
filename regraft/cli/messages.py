"""What the commands write besides their results."""

import re
import sys

from regraft.errors import CheckpointError, RequestError, UnsupportedModelError, describe

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# The library's messages speak of its own keywords.
_AS_FLAGS = {
    "trust_remote_code=True": "--trust-remote-code",
    "strict=True": "--strict",
    "api_key": "--api-key",
    "device='auto'": "--device auto",
    "engine.max_length": "the length limit",
    "do_sample=True": "--do-sample",
    "Use engine.generate,": "Use regraft generate without --chat,",
    ", or set engine.tokenizer.chat_template": ", or add a template to its tokenizer",
    "engine.embed": "engine.embed, from Python",
}


class CommandError(Exception):
    """Its message is for the user, as it stands."""

    exit_code = 1


class UsageError(CommandError):
    exit_code = 2


def visible(text: str) -> str:
    """Spells out the control characters that a terminal would obey."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def note(text: str) -> None:
    """One line on standard error, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(visible(" ".join(text.splitlines())), file=sys.stderr)


def show(text: str) -> None:
    """A model's text on standard output. A pipe or a file gets it unchanged."""
    print(visible(text.replace("\r", "")) if sys.stdout.isatty() else text, end="", flush=True)


def explain(error: BaseException) -> str:
    if isinstance(error, CommandError):
        return str(error)
    if hasattr(error, "format_message"):  # from the parser, whose exception classes typer keeps private
        command = getattr(getattr(error, "ctx", None), "command_path", "regraft")
        return f"{error.format_message().removesuffix('.')}. See '{command} --help'."
    if isinstance(error, RequestError | CheckpointError | UnsupportedModelError | ValueError | FloatingPointError):
        text = str(error).removeprefix("Prompt 0: ")
        if text != str(error):
            text = f"Cannot use the prompt: {text}"
        for keyword, flag in _AS_FLAGS.items():
            text = text.replace(keyword, flag)
        return text
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return "Out of memory. Lower --max-requests or --cache-tokens, use a smaller model, or raise any ulimit -v."
    return f"{describe(error).removesuffix('.')}. Set REGRAFT_TRACEBACK=1 to see where it was raised."
