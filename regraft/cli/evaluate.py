"""`regraft eval`: the `lm_eval` command, which has no way of its own to find a model in another package."""

import importlib
import importlib.util
import sys

import typer

from regraft.cli.messages import CommandError

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def evaluate(context: typer.Context) -> None:
    """Run lm_eval with these arguments, where --model regraft is known."""
    if importlib.util.find_spec("lm_eval") is None:
        raise CommandError("This needs lm-evaluation-harness. Install it with: pip install 'regraft[eval]'")
    importlib.import_module("regraft.integrations.harness")
    own_arguments, sys.argv = sys.argv, ["regraft eval", *context.args]
    try:
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    finally:
        sys.argv = own_arguments
