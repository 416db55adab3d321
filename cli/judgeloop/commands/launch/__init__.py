"""`judgeloop launch TARGET`. Each module here is a target."""

import typer

from judgeloop.commands import register_modules


def register(app: typer.Typer) -> None:
    targets = typer.Typer(help="Run a recipe on a cluster.", no_args_is_help=True)
    register_modules(__name__, targets)
    app.add_typer(targets, name="launch")
