"""Whether the mirror can be written to, and which run it would restore."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_trainer.run_folder.mirror import Mirror


@contextmanager
def as_restored(recipe: Recipe) -> Iterator[tuple[Recipe, str | None]]:
    """The recipe to check, and a line for the report.

    If the run would be restored, `run_dir` holds its records, so that it is checked as the resume that it is.
    """
    if not recipe.mirror:
        yield recipe, None
        return
    with tempfile.TemporaryDirectory() as folder:
        steps = Mirror(recipe.mirror, recipe.run_dir).preview(Path(folder))
        if steps is None:
            yield recipe, f"{recipe.mirror} can be written to"
            return
        try:
            yield (
                recipe.model_copy(update={"run_dir": Path(folder)}),
                f"step {steps} is restored from {recipe.mirror}",
            )
        except InputError as error:
            if folder not in str(error):
                raise
            raise InputError(str(error).replace(folder, recipe.mirror).replace("run_dir", "mirror")) from None
