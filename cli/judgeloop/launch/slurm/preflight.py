"""What a launch runs in the jobs' own environment before it submits them: `preflight RECIPE [download]`."""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from judgeloop.check.checks import check_recipe
from judgeloop.check.machine import TRAINING_LIBRARIES
from judgeloop.launch.memory import requested_gibibytes
from judgeloop.launch.slurm.snapshot import MEMORY_FILE
from judgeloop_common.errors import MESSAGE_PREFIX, JudgeloopError, UnavailableError, require_extra, summarize
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_common.recipe.backends import OpenAIBackend

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


def preflight(path: Path, *, download: bool) -> None:
    for library in TRAINING_LIBRARIES:
        require_extra("train", library, "The jobs' Python")
    recipe = load_recipe(Recipe, path)
    report = check_recipe(recipe)
    print(*report.lines(), sep="\n", flush=True)
    path.with_name(MEMORY_FILE).write_text(json.dumps(requested_gibibytes(recipe, report)))
    backends = recipe.judge.backends if recipe.starts_judge else []
    models = {recipe.model.name, *(each.model for each in backends if not isinstance(each, OpenAIBackend))}
    if recipe.algorithm.teacher:
        models.add(recipe.algorithm.teacher)
    for name in sorted(models) if download else ():
        if not Path(name).is_absolute():
            print(f"{'Downloaded':<12}{_download(name)}", flush=True)


def _download(name: str) -> str:
    """Download one format of the weights. The check has fetched a tokenizer that lives elsewhere."""
    try:
        for weights in ("*.safetensors", "*.bin"):
            folder = snapshot_download(
                name, allow_patterns=[*_SMALL_FILES, weights], ignore_patterns=["onnx/*", "original/*"]
            )
            if any(Path(folder).glob(weights)):
                break
    except Exception as error:  # the client lets its HTTP library's own errors through
        raise UnavailableError(f"Cannot download {name}: {summarize(error)}") from None
    return folder


if __name__ == "__main__":
    try:
        preflight(Path(sys.argv[1]), download="download" in sys.argv[2:])
    except JudgeloopError as error:
        print(f"{MESSAGE_PREFIX}{error}", file=sys.stderr)
        sys.exit(error.exit_code)
