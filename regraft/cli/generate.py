"""`regraft generate`: one prompt, or a file of them."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from regraft.cli.job import Job, conversation
from regraft.cli.messages import UsageError, note, show
from regraft.cli.options import Decoding, Loading, Model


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
    sampling = decoding.sampling(num_return_sequences=samples, logprobs=logprobs or None)
    chat = chat or system is not None
    if source is not None:
        return Job(model, loading, sampling, chat, system).run(source, layout, encoding, output)

    if output or samples or logprobs or layout != "auto" or encoding is not None:
        raise UsageError("--output, --format, --encoding, --num-return-sequences and --logprobs need --input.")
    if not prompt:
        raise UsageError("The PROMPT is empty. Give some text to continue.")
    with loading.engine(model) as engine:
        for piece in engine.stream(conversation(prompt, system) if chat else prompt, sampling):
            show(piece.text)
        show("\n")
        if piece.completion and piece.completion.finish_reason == "length" and not sampling.max_new_tokens:
            note(f"The output was cut off after {len(piece.completion.token_ids)} tokens. See --max-new-tokens.")
    return 0
