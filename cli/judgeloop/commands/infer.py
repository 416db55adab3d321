"""`judgeloop infer`."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer

from judgeloop.arguments import EnvFiles, Overrides, RecipeFile
from judgeloop.commands.merge import Checkpoint
from judgeloop_common.errors import InputError, UnavailableError, require_extra
from judgeloop_common.recipe import JudgeRecipe, Recipe, dump_recipe, load_recipe


def infer(
    recipe_file: RecipeFile,
    out: Annotated[Path, typer.Option(help="The JSON Lines file for the answers.")],
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        typer.Option(help="A run, checkpoint, adapter or whole model. By default the recipe's, untrained."),
    ] = None,
    checkpoint: Checkpoint = None,
    data: Annotated[str | None, typer.Option(help="The prompts. By default the recipe's data.val.")] = None,
    samples: Annotated[int, typer.Option(min=1, max=1024, help="Answers for each prompt.")] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    env_file: EnvFiles = None,
) -> None:
    """Run a model over a file of prompts. Running the same command again resumes."""
    if samples > 1 and not temperature:
        raise InputError("Greedy answers are all the same. With --samples, give a --temperature above 0.")
    if not (temperature == 0 or 0.01 <= temperature <= 100):
        raise InputError("--temperature must be 0, or from 0.01 to 100.")
    prompts = [f"data.val={json.dumps(data, ensure_ascii=False)}"] if data else []
    recipe = load_recipe(Recipe, recipe_file, [*prompts, *(overrides or [])])
    require_extra("train", "peft", "`infer`")
    from judgeloop_trainer.research.infer import Inference, Sampling, choose_model

    recipe = recipe.model_copy(update={"model": choose_model(recipe.model, model, checkpoint)})
    rollout = recipe.rollout
    job = Inference(
        recipe, Sampling(samples, temperature, rollout.top_p, rollout.max_new_tokens, recipe.train.seed)
    )
    if job.rows.overlong:
        print(job.rows.describe_overlong())
    with job.writing(out) as outputs:
        if (found := len(job.done)) < job.total:
            # Never the service at rollout.url: loading an adapter there would change a live run's policy.
            asyncio.run(with_own_service("rollout", recipe, lambda address: job.generate(address, outputs)))
    print(f"{out}: {job.total:,} answers" + (f", of which {found:,} were there already" if found else ""))


async def with_own_service(name: str, recipe: JudgeRecipe, work: Callable[[str], Awaitable[None]]) -> None:
    """Start a service for as long as `work(address)` takes. Its log is kept only if it dies."""
    from judgeloop.supervisor import local_service

    folder, died = Path(tempfile.mkdtemp(prefix=f"judgeloop-{name}-")), True
    (folder / "recipe.yaml").write_text(dump_recipe(recipe), encoding="utf-8")
    private = [f"{name}.host=127.0.0.1", f"{name}.http_port=0", f"{name}.grpc_port=0"]
    try:
        async with local_service(name, folder / "recipe.yaml", private, folder) as service:
            working, dying = (
                asyncio.ensure_future(work(service.address)),
                asyncio.ensure_future(service.died()),
            )
            try:
                await asyncio.wait([working, dying], return_when=asyncio.FIRST_COMPLETED)
                if working.done() and isinstance(working.exception(), UnavailableError):
                    await asyncio.wait([dying], timeout=2)  # the call fails first, but the service knows why
                await (dying if dying.done() else working)
            finally:
                died = dying.done()
                working.cancel()
                dying.cancel()
                await asyncio.gather(working, dying, return_exceptions=True)
    finally:
        if not died:
            shutil.rmtree(folder)


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Evaluate")(infer)
