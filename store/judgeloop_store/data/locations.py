"""From a source's path, pattern or Hub address to files on this machine."""

import glob
from collections.abc import Sequence
from pathlib import Path

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.data import HUB_PREFIX
from judgeloop_store.data.harbor_archives import task_folders
from judgeloop_store.data.harbor_tasks import store_folder
from judgeloop_store.data.hub import HubDataset


def find_files(
    location: str, subset: str | None = None, splits: Sequence[str] = ("train",)
) -> dict[str, Path]:
    """Return the location's files in a fixed order, each under the name by which the user knows it."""
    if location.startswith(HUB_PREFIX):
        return HubDataset(location).files(subset, splits)
    if saved := saved_dataset_files(Path(location), splits):
        return {str(path): path for path in saved}
    names = [location] if Path(location).exists() else sorted(glob.glob(location, recursive=True))  # noqa: PTH207
    if tasks := task_folders(map(Path, names)):
        return {str(folder): store_folder(folder) for folder in tasks}
    if Path(location).is_dir():
        raise InputError(
            f"{location} is a folder. It has no Harbor task. "
            f"Name a file in it, or a pattern such as {location}/*.jsonl."
        )
    if not (files := {name: Path(name) for name in names if Path(name).is_file()}):
        raise InputError(f"There is no data file {location}.")
    return files


def saved_dataset_files(folder: Path, splits: Sequence[str]) -> list[Path]:
    """List the Arrow files in a folder that `save_to_disk` of `datasets` wrote. Any other folder has none."""
    if (folder / "dataset_dict.json").is_file():
        saved = sorted(path.parent.name for path in folder.glob("*/state.json"))
        if not (split := next(filter(saved.__contains__, splits), None)):
            raise InputError(
                f"{folder} has no split `{splits[0]}`. Set `split` to one of: {', '.join(saved)}."
            )
        folder /= split
    # Any cache-*.arrow beside them is what `map` or `filter` has left.
    return sorted(folder.glob("data-*.arrow")) if (folder / "state.json").is_file() else []
