"""A resolved recipe and the files that it names, laid out so that they work in any folder."""

import glob
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from judgeloop_common.errors import InputError
from judgeloop_common.files import files_at
from judgeloop_common.recipe import JudgeRecipe, Recipe, dump_recipe
from judgeloop_common.recipe.algorithm import AlgorithmConfig
from judgeloop_common.recipe.backends import EmbeddedBackend, VllmBackend
from judgeloop_common.recipe.data import RowFormat, Source
from judgeloop_common.recipe.fork import ForkConfig
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_common.recipe.tasks import RewardModelTask, leaves
from judgeloop_common.recipe.tool_servers import McpConfig
from judgeloop_common.user_code.imports import Imports, follow_imports
from judgeloop_store.data.harbor_archives import task_folders, task_paths
from judgeloop_store.run import documents, layout
from judgeloop_store.run.parent import Parent
from judgeloop_store.run.stored_secrets import without_stored_secrets

FOR_LAUNCHERS = ("launch_files", "slurm", "kubernetes", "hf_jobs")
"""The recipe's sections that only a launcher reads, which are left out of what it ships."""

_JudgeModel = EmbeddedBackend | VllmBackend | RewardModelTask
"""The judge's sections whose `model` may be a local folder."""


class LaunchBundle:
    """What a launcher ships to a cluster: a resolved recipe, and the local files that it names.

    `settings` is the recipe, to be saved at the top of a folder that has `files` under their names.
    The user's code and chat template always go along. With `inputs`, so do local data, its images, models,
    and what a fork needs of its parent, but for those in the folders of `keep`. Where the run writes is the
    launcher's to set.
    """

    def __init__(
        self, recipe: Recipe, *, inputs: bool, keep: Sequence[Path] = (), with_parent: bool = True
    ) -> None:
        self.files: dict[str, Path] = {}
        # A fork that has begun resumes without its parent, which may have gone.
        self._with_parent = with_parent and recipe.fork is not None and recipe.fork.run.exists()
        self._inputs, self._keep, self._data = inputs, keep, recipe.data
        self._is_supervised = recipe.algorithm.is_supervised
        self._places: dict[Path, str] = {}
        code = find_user_code(recipe).files
        named = [each.cwd for each in recipe.environments.values() if isinstance(each, McpConfig)]
        included = [file for path in recipe.launch_files for file in files_at(path)]
        # A tool server's folder moves only if `launch_files` says which of its files go along.
        self._cwds = {cwd for cwd in named if cwd and any(file.is_relative_to(cwd) for file in included)}
        folders = [*self._cwds, *(file.parent for file in code)]
        self._code_root = Path(os.path.commonpath(folders)) if folders else Path()
        self.files |= {self._code_name(file): file for file in sorted(code)}
        self.settings: dict[str, Any] = yaml.safe_load(dump_recipe(recipe))
        for key in FOR_LAUNCHERS:
            del self.settings[key]
        self._relocate(recipe, self.settings)

    def recipe_text(self) -> str:
        return yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)

    def _relocate(self, part: Any, dumped: Any) -> None:
        """Rewrite the paths in `dumped`, which is the plain copy of the recipe's `part`, at any depth."""
        if isinstance(part, BaseModel):
            dumped |= self._new_paths(part)
            part = dict(part)
        if isinstance(part, dict):
            for key in (key for key in part if key in dumped):
                self._relocate(part[key], dumped[key])
        elif isinstance(part, list):
            for pair in zip(part, dumped, strict=True):
                self._relocate(*pair)

    def _new_paths(self, section: BaseModel) -> dict[str, str]:
        """Add the files that one section names, and return their new paths by key."""
        if isinstance(section, AlgorithmConfig):
            paths = {"file": self._code_name(section.file)} if section.file else {}
            if section.teacher and self._carries(section.teacher):
                paths["teacher"] = self._carry_model(Path(section.teacher))
            return paths
        if file := getattr(section, "file", None):  # a grader's or an environment's
            return {"file": self._code_name(file)}
        if isinstance(section, McpConfig) and section.cwd and section.cwd in self._cwds:
            return {"cwd": self._code_name(section.cwd)}
        if isinstance(section, Source) and self._carries(section.path):
            return {"path": self._carry_data(section)}
        if isinstance(section, _JudgeModel) and self._carries(section.model):
            return {"model": self._carry_model(Path(section.model))}
        if isinstance(section, ForkConfig) and self._with_parent and self._carries(section.run):
            return {"run": self._carry_parent(section)}
        if isinstance(section, ModelConfig):
            keys = [key for key in ("name", "tokenizer", "adapter") if self._carries(getattr(section, key))]
            keys += ["chat_template"] if section.chat_template else []
            return {key: self._carry_model(Path(getattr(section, key))) for key in keys}
        return {}

    def _carries(self, location: str | Path | None) -> bool:
        path = Path(location or "")  # a recipe's local paths are absolute, and names on the Hub are not
        return self._inputs and path.is_absolute() and not any(map(path.is_relative_to, self._keep))

    def _code_name(self, file: Path) -> str:
        return f"code/{file.relative_to(self._code_root).as_posix()}"

    def _carry_model(self, path: Path) -> str:
        place = self._place("models", path)
        self.files |= {Path(place, file.relative_to(path)).as_posix(): file for file in files_at(path)}
        return f"./{place}"

    def _carry_parent(self, fork: ForkConfig) -> str:
        """Add the files that the fork will read. An earlier release's manifest may hold secrets."""
        parent, place = Parent(fork), f"parent/{fork.run.name}"
        self._made = tempfile.TemporaryDirectory()  # which lasts as long as the bundle
        documents.write_manifest(Path(self._made.name), without_stored_secrets(parent.manifest))
        self.files[f"{place}/{layout.MANIFEST}"] = Path(self._made.name, layout.MANIFEST)
        self.files |= {f"{place}/{name}": fork.run / name for name in parent.files_read()}
        return f"./{place}"

    def _carry_data(self, source: Source) -> str:
        """Add a source's files, and return its new path.

        A pattern stays a pattern, below the last folder that it spells out.
        """
        path = Path(source.path)
        root = next(folder for folder in path.parents if folder.is_dir())
        matches = [path] if path.exists() else [*map(Path, glob.glob(source.path, recursive=True))]  # noqa: PTH207
        tasks = [file for task in task_folders(matches) for file in sorted(task_paths(task))]
        if path.is_dir() and not tasks:  # what `save_to_disk` wrote
            matches = files_at(path)
        matches = tasks or [*matches, *self._images(source, matches, root)]
        place = self._place("data", root)
        self.files |= {f"{place}/{file.relative_to(root)}": file for file in matches if file.is_file()}
        return f"{place}/{path.relative_to(root)}"

    def _images(self, source: Source, files: list[Path], root: Path) -> Iterator[Path]:
        for file in filter(Path.is_file, files):
            named = _named_images(file, self._data.row_format(source), source.limit, self._is_supervised)
            yield from _images_to_carry(file, named, root, self._keep)

    def _place(self, kind: str, path: Path) -> str:
        """Name a path's folder in the bundle. The name is the same at each launch, so that a run resumes."""
        if path not in self._places:
            number = sum(place.startswith(kind) for place in self._places.values()) + 1
            self._places[path] = f"{kind}/{number}" + (f"-{path.name}" if kind == "models" else "")
        return self._places[path]


def find_user_code(recipe: JudgeRecipe) -> Imports:
    """Find the recipe's own Python files, what they import, and its `launch_files`."""
    graders = [grader for task in recipe.judge.tasks.values() for grader, _ in leaves(task)]
    found = Imports({file for path in recipe.launch_files for file in files_at(path)})
    for section in (*graders, *recipe.environments.values(), recipe.algorithm):
        if file := getattr(section, "file", None):
            imports = follow_imports(file)
            found.files |= imports.files
            found.libraries = imports.libraries | found.libraries
    return found


def _images_to_carry(
    file: Path, named: Iterator[tuple[str, Path]], root: Path, keep: Sequence[Path]
) -> Iterator[Path]:
    """List the image files that a data file's rows name, and that must go along with it.

    Rows are not rewritten, so an image moves with `root`, or must be in a folder of `keep`.
    """
    for written, image in named:
        if written.startswith(("/", "file://")):
            if any(map(image.is_relative_to, keep)):
                continue
        elif image.is_relative_to(root):
            yield image
            continue
        raise InputError(
            f"{file} names the image {written}, which cannot go along. Give it a relative path within {root}."
        )


def _named_images(
    file: Path, row_format: RowFormat, limit: int | None, with_answers: bool
) -> Iterator[tuple[str, Path]]:
    """Yield each image's path as written and as found. What is wrong with a row is for `check` to say."""
    if not find_spec("pyarrow"):  # the base install reads no rows
        return
    from judgeloop_store.data.examples import ExampleBuilder
    from judgeloop_store.data.formats import read_records
    from judgeloop_store.data.image_cells import locate
    from judgeloop_store.data.prompts import PromptBuilder

    builder = (ExampleBuilder if with_answers else PromptBuilder)(row_format)
    with suppress(InputError):
        for _, record in islice(read_records(str(file), file, builder.expected_columns), limit):
            for written in builder.build(record).images:
                with suppress(InputError):  # it may be on a volume that only the cluster has
                    if isinstance(written, str):
                        yield written, Path(os.path.normpath(locate(written, file.parent)))
