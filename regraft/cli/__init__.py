"""The `regraft` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import regraft
from regraft.cli import commands
from regraft.cli.messages import explain, note
from regraft.cli.options import with_groups

# Without rich, brackets in a prompt or a path are never taken for markup.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (commands.generate, commands.chat, commands.serve, commands.check, commands.bench):
    app.command()(with_groups(_command))
app.command("eval", context_settings=commands.PASSING_ALL_ON)(commands.evaluate)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Make any Hugging Face model fast in one call."""
    if version:
        print(f"regraft {regraft.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, or 1 after an error, 2 after bad usage and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *args, **kwargs: note(f"Warning: {message}")
            return app(arguments, prog_name="regraft", standalone_mode=False, windows_expand_args=False) or 0
    except Exception as error:
        if os.environ.get("REGRAFT_TRACEBACK"):
            raise
        note(f"Error: {explain(error)}")
        return getattr(error, "exit_code", 1)
