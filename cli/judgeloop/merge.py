"""`judgeloop merge`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from judgeloop.arguments import refuse_url
from judgeloop_common.errors import InputError, require_extra

Checkpoint = Annotated[
    str | None,
    typer.Option(metavar="latest|best|STEP", help="Which of the run's checkpoints. `best` is by validation."),
]
Base = Annotated[str | None, typer.Option(help="The base model, if it has moved.")]
AllowOtherBase = Annotated[
    bool,
    typer.Option(
        "--allow-other-base", help="Use a base whose weights are not those that the run trained on."
    ),
]


class Precision(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def merge(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A run, checkpoint or PEFT folder.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.", callback=refuse_url)],
    checkpoint: Checkpoint = None,
    base: Base = None,
    allow_other_base: AllowOtherBase = False,
    dtype: Annotated[
        Precision,
        typer.Option(help="`auto` is the base model's own, unless that would round the adapter away."),
    ] = Precision.AUTO,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to a private repository on the Hub.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make a public repository, or write to one.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Write to a repository that has files already.")
    ] = False,
) -> None:
    """Write a plain Hugging Face model: the base model with an adapter folded in, or from shards."""
    if (public or replace) and not push:
        raise InputError("--public and --replace go with --push OWNER/NAME.")
    require_extra("train", "peft", "`merge`")
    from judgeloop_store.run.saved import find_saved

    if not (saved := find_saved(source, checkpoint)):
        raise InputError(f"{source} is not the folder of a run, a checkpoint or a PEFT adapter.")
    from judgeloop.hub_model import HubRepository, model_card
    from judgeloop.infer.models import base_model
    from judgeloop_trainer.api import merge_model

    model = base_model(saved, base, trust_remote_code, allow_other_base)
    if repository := HubRepository(push, public=public, replace=replace) if push else None:
        repository.prepare()
    merge_model(saved, model, out.resolve(), dtype.value)
    print(f"Wrote {out}: {model.name} with {saved.folder}")
    if push and repository:
        (out / "README.md").write_text(model_card(push, model.name, saved), encoding="utf-8")
        print(f"Pushed it to {repository.push(out)}")


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Evaluate")(merge)
