"""The entry point: lists the commands, and turns errors into one message and an exit code."""

import os
import stat
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from judgeloop import ask, control, merge, report, serve
from judgeloop.audit import command as audit
from judgeloop.check import command as check
from judgeloop.compare import command as compare
from judgeloop.evaluate import command as evaluate
from judgeloop.infer import command as infer
from judgeloop.init import command as init
from judgeloop.launch import command as launch
from judgeloop.prepare import command as prepare
from judgeloop.run import command as run
from judgeloop.sweep import command as sweep
from judgeloop.tune import command as tune
from judgeloop_common.errors import MESSAGE_PREFIX, JudgeloopError
from judgeloop_common.logs import configure_logs

_COMMANDS = (
    init,
    run,
    serve,
    launch,
    sweep,
    check,
    ask,
    audit,
    tune,
    prepare,
    control,
    report,
    infer,
    evaluate,
    compare,
    merge,
)
"""The modules that register commands, in the order of --help."""
_QUIET_LIBRARIES = {
    "GRPC_VERBOSITY": "ERROR",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # children exec at once
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"judgeloop {version('judgeloop')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Train language models by reinforcement learning against another model's judgement.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for module in _COMMANDS:
        module.register(app)
    return app


def _keep_new_files_private() -> None:
    """Logs, caches, reports and results all hold samples. Whatever writes them inherits this.

    A umask that lets the group write is how a team shares folders, such as a cache of models, so then
    the group keeps its rights. Merely reading is most systems' default, also where all users have one group.
    """
    before = os.umask(0o077)
    shares_with_group = not before & stat.S_IWGRP
    os.umask(before | (0o007 if shares_with_group else 0o077))


def main() -> None:
    _keep_new_files_private()
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    configure_logs()
    try:
        build_app()(prog_name="judgeloop")
    except JudgeloopError as error:
        print(f"{MESSAGE_PREFIX}{error}", file=sys.stderr)
        sys.exit(error.exit_code)
