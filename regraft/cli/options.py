"""The groups of options that several commands take."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import regraft
from regraft.options import Quantization

if TYPE_CHECKING:
    from regraft.adapter.checkpoint.files import Checkpoint

Model = Annotated[str, Argument(metavar="MODEL", help="A Hub id, a folder or a GGUF file.", show_default=False)]


@dataclass(frozen=True)
class Loading:
    """Keywords of `regraft.load`."""

    gguf_file: Annotated[str | None, Option(metavar="NAME", help="The GGUF file to load, of those in MODEL.")] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], Option(help="auto is the checkpoint's own.")
    ] = "auto"
    device: Annotated[str, Option(help="cpu, cuda, cuda:1 and so on.")] = "auto"
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's own code.")] = False
    backend: Annotated[Literal["auto", "cpu", "triton", "torch"], Option(help="The kernels.")] = "auto"
    strict: Annotated[bool, Option("--strict", help="Fail rather than fall back to the model's own cache.")] = False
    max_length: Annotated[int | None, Option(min=1, help="The most tokens of prompt and output together.")] = None
    max_requests: Annotated[int | None, Option(min=1, help="The most requests that run at once.")] = None
    cache_tokens: Annotated[int | None, Option(min=1, help="The size of the cache.")] = None
    quantization: Annotated[Quantization | None, Option(help="Hold the weights in fewer bits.")] = None
    speculation: Annotated[Literal["ngram"] | None, Option(help="Guess tokens from the text so far.")] = None

    def checkpoint(self, model: str) -> "Checkpoint":
        from regraft.adapter.checkpoint.gguf.files import open_checkpoint

        return open_checkpoint(model, self.revision, None, self.trust_remote_code, self.gguf_file)

    def engine(self, model: str, **more: Any) -> "regraft.Engine":
        return regraft.load(model, **vars(self), **more, progress=None if sys.stderr.isatty() else False)


@dataclass(frozen=True)
class Decoding:
    """Fields of `regraft.Sampling`."""

    max_new_tokens: Annotated[int | None, Option("--max-new-tokens", "-n", min=1, help="The longest output.")] = None
    min_new_tokens: Annotated[int | None, Option(min=0, help="No EOS before this many tokens.")] = None
    do_sample: Annotated[bool | None, Option("--do-sample/--greedy", help="Overrule the checkpoint.")] = None
    temperature: Annotated[float | None, Option("--temperature", "-t", help="0 is greedy. Above that, it samples.")] = (
        None
    )
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None
    min_p: Annotated[float | None, Option(help="Leave out tokens below this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, Option(help="1 is off.")] = None
    presence_penalty: Annotated[float | None, Option(help="Taken off each token that the output has.")] = None
    frequency_penalty: Annotated[float | None, Option(help="The same, for each time that it has it.")] = None
    stop_strings: Annotated[list[str] | None, Option("--stop", help="End before this text. May be repeated.")] = None
    ignore_eos: Annotated[bool | None, Option("--ignore-eos", help="Go on after an EOS token.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None

    def sampling(self, **more: Any) -> "regraft.Sampling":
        fields: dict[str, Any] = vars(self) | {"stop_strings": self.stop_strings or None}
        return regraft.Sampling(**fields, **more)


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Shows typer each field of a dataclass parameter as an option, and hands the command the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if dataclasses.is_dataclass(each.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [each for name, each in own.items() if name not in groups]
    parameters += [each.replace(kind=each.KEYWORD_ONLY) for fields in members.values() for each in fields.values()]

    @functools.wraps(command)
    def run(**given: Any) -> Any:
        made = {name: group(**{field: given.pop(field) for field in members[name]}) for name, group in groups.items()}
        return command(**given, **made)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
