"""The arguments of each command. What does the work is imported only once they are checked, as it needs torch."""

import functools
import importlib.util
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from regraft import collector
from regraft.cli.messages import CommandError, UsageError, explain, note, show
from regraft.cli.options import Decoding, Loading, Model
from regraft.server.settings import Pooling, Settings

PASSING_ALL_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
_importing = functools.partial(collector.paused, making_lasting_objects=True)


def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help="The text to continue.")] = None,
    *,
    source: Annotated[
        str | None, Option("--input", "-i", metavar="FILE", help="Prompts: text, JSON or CSV; - for standard input.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Where results go. An unfinished one is resumed.")
    ] = None,
    layout: Annotated[
        Literal["auto", "text", "jsonl", "json", "csv", "tsv"], Option("--format", help="Of the input.")
    ] = "auto",
    encoding: Annotated[str | None, Option(help="Of the input, such as cp1252, if it is not Unicode.")] = None,
    chat: Annotated[bool, Option("--chat", help="Treat text as a user's message, in the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message before it. Implies --chat.")] = None,
    samples: Annotated[int | None, Option("--num-return-sequences", min=1, help="Samples for each line.")] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="Add token ids and log-probabilities to results.")] = False,
    decoding: Decoding,
    loading: Loading,
) -> int:
    """Continue a prompt, or each line of a file.

    Sampling options that are not given come from the checkpoint's generation_config.
    """
    if (prompt is None) == (source is None):
        raise UsageError("Give either a PROMPT, in quotes, or a file of prompts with --input.")
    if source is None and (output or samples or logprobs or layout != "auto" or encoding is not None):
        raise UsageError("--output, --format, --encoding, --num-return-sequences and --logprobs need --input.")
    if prompt == "":
        raise UsageError("The PROMPT is empty. Give some text to continue.")
    with _importing():
        from regraft.cli.job import Job, conversation

    sampling = decoding.sampling(num_return_sequences=samples, logprobs=logprobs or None)
    chat = chat or system is not None
    if source is not None:
        return Job(model, loading, sampling, chat, system).run(source, layout, encoding, output)

    assert prompt
    with loading.engine(model) as engine:
        for piece in engine.stream(conversation(prompt, system) if chat else prompt, sampling):
            show(piece.text)
        show("\n")
        if piece.completion and piece.completion.finish_reason == "length" and not sampling.max_new_tokens:
            note(f"The output was cut off after {len(piece.completion.token_ids)} tokens. See --max-new-tokens.")
    return 0


def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    decoding: Decoding,
    loading: Loading,
) -> int:
    """Talk with a model, through its chat template."""
    with _importing():
        from regraft.cli.chat import run

    return run(model, system, decoding, loading)


def serve(
    model: Model,
    *,
    host: Annotated[str, Option(help="The address to listen on. Any other needs --api-key.")] = Settings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = Settings.port,
    api_key: Annotated[str | None, Option(envvar="REGRAFT_API_KEY", help="The key that clients must send.")] = None,
    name: Annotated[str | None, Option(help="The model's name in requests, if not MODEL.")] = None,
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A LoRA adapter, served as a model. May be repeated.")
    ] = None,
    pooling: Annotated[Pooling | None, Option(help="For embeddings, if not as the checkpoint says.")] = None,
    max_queue: Annotated[int, Option(min=1, help="The most requests that run or wait.")] = Settings.max_queue,
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = Settings.max_body_bytes,
    allow_media_urls: Annotated[
        bool, Option("--allow-media-urls", help="Fetch any http(s) URL that a request names as a picture.")
    ] = False,
    media_folder: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Read pictures in this folder, by file:// URLs.")
    ] = None,
    prefix_cache: Annotated[bool, Option(help="Reuse the work of prompts that began the same way.")] = True,
    loading: Loading,
) -> int:
    """Serve a model with OpenAI's API."""
    from regraft.server import Server

    adapters = dict(each.partition("=")[::2] for each in adapter or ())
    if len(adapters) < len(adapter or ()) or not all((*adapters, *adapters.values())):
        raise UsageError("Give each --adapter as NAME=PATH, with a name of its own.")
    try:
        settings = Settings(
            host=host,
            port=port,
            api_key=api_key,
            name=name or model,
            pooling=pooling,
            max_queue=max_queue,
            max_body_bytes=max_body_bytes,
            allow_media_urls=allow_media_urls,
            media_folder=media_folder,
        )
    except ValueError as error:
        raise UsageError(explain(error)) from None
    try:
        server = Server(settings)  # so that a port which is taken shows before the model is loaded
    except ImportError as error:
        raise CommandError(str(error)) from None
    with server, loading.engine(model, prefix_cache=prefix_cache, frozen=True) as engine:
        for adapter_name, path in adapters.items():
            engine.load_adapter(path, adapter_name)
        server.start(engine)
        received: list[int] = []

        def stop(number: int, frame: object) -> None:
            server.stop(cancel=bool(received))
            received.append(number)

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        note(f"Serving {settings.name} at {server.base_url}. Ctrl-C finishes what is running, and a second cancels it.")
        server.wait()
    return 130 if signal.SIGINT in received else 0


def check(
    model: Model,
    *,
    show: Annotated[bool, Option("--show", help="Also print the fused step.")] = False,
    loading: Loading,
) -> int:
    """Show how a model is run, and its error against transformers."""
    with _importing():
        from regraft.cli.check import run

    return run(model, show, loading)


def bench(
    model: Model,
    *,
    prompts: Annotated[int, Option(min=2, help="The size of the batch.")] = 16,
    prompt_tokens: Annotated[int, Option(min=1, help="The longest prompt; the shortest is a quarter of it.")] = 128,
    new_tokens: Annotated[int, Option(min=1, help="The length of every output.")] = 32,
    rounds: Annotated[int, Option(min=1, help="Runs of each workload. The fastest counts.")] = 1,
    loading: Loading,
) -> int:
    """Time regraft and transformers' generate, on one prompt and on a batch."""
    with _importing():
        from regraft.cli.bench import run

    return run(model, prompts, prompt_tokens, new_tokens, rounds, loading)


def evaluate(context: Context) -> None:
    """Run lm_eval with these arguments, where --model regraft is known."""
    if importlib.util.find_spec("lm_eval") is None:
        raise CommandError("This needs lm-evaluation-harness. Install regraft with its `eval` extra.")
    importlib.import_module("regraft.integrations.harness")  # lm_eval has no way to find a model in another package
    own_arguments, sys.argv = sys.argv, ["regraft eval", *context.args]
    try:
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    finally:
        sys.argv = own_arguments
