"""Finds a dataset's files on the Hugging Face Hub: by a pattern, or by its subset and split."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from judgeloop_common.errors import InputError, UnavailableError, summarize
from judgeloop_common.recipe.data import DATA_SUFFIXES, HELD_OUT_SPLITS, HUB_PREFIX

_ADDRESS = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/\w+/\w+|[^/]+))?(/(?P<pattern>.*))?")
_CARD = "README.md"
_NOT_ROWS = re.compile(r"(^|/)(dataset_infos?|dataset_dict|state|config)\.json$")


class HubDataset:
    """A dataset at one revision. Only the files that are asked for are fetched, to the client's cache."""

    def __init__(self, location: str) -> None:
        if not (address := _ADDRESS.fullmatch(location.removeprefix(HUB_PREFIX))):
            raise InputError(f"{location} names no dataset. Write OWNER/NAME, such as openai/gsm8k.")
        self._location = location
        self._repo, self._revision, self._pattern = address.group("repo", "revision", "pattern")

    def files(self, subset: str | None, splits: Sequence[str]) -> dict[str, Path]:
        """Return the files by their addresses. Of `splits`, the first that the dataset has counts."""
        if self._pattern:
            if not (found := self._fetch([self._pattern])):
                raise InputError(
                    f"No file of the dataset {self._repo} matches `{self._pattern}`. See them on the Hub."
                )
        elif configs := self._configs():
            found = self._fetch(self._patterns_in_card(configs, subset, splits))
        else:
            found = self._named_after_split(subset, splits)
        if not found:
            raise InputError(
                f"The dataset {self._repo} has no files for the split `{splits[0]}`. Set `split` or `subset` "
                f"on the source, or name the files: {HUB_PREFIX}{self._repo}/PATTERN."
            )
        prefix = self._location.removesuffix(self._pattern or "").removesuffix("/")
        return {f"{prefix}/{name}": path for name, path in found.items()}

    def _configs(self) -> list[dict[str, Any]]:
        """Return the subsets that the dataset's card lists with their files, as `load_dataset` reads them."""
        card = self._fetch([_CARD]).get(_CARD)
        text = card.read_text("utf-8-sig", errors="replace") if card else ""
        header = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
        try:
            configs = yaml.safe_load(header[1]).get("configs") or [] if header else []
            return [config for config in configs if config.get("data_files")]
        except (yaml.YAMLError, AttributeError, TypeError):
            return []

    def _patterns_in_card(
        self, configs: list[dict[str, Any]], subset: str | None, splits: Sequence[str]
    ) -> list[str]:
        by_name = {str(config.get("config_name")): config for config in configs}
        defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
        chosen = subset or next(iter(defaults or (by_name if len(by_name) == 1 else ())), None)
        if chosen not in by_name:
            raise InputError(
                f"The dataset {self._repo} has the subsets {', '.join(by_name)}. "
                f"Name one: {{path: {self._repo}, subset: {next(iter(by_name))}}}."
            )
        by_split: dict[str, list[str]] = {}
        for entry in _listed(by_name[chosen]["data_files"]):
            split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            by_split.setdefault(str(split), []).extend(_listed(paths))
        if not (split := next(filter(by_split.__contains__, splits), None)):
            raise InputError(
                f"The dataset {self._repo} has no split `{splits[0]}`. "
                f"Set `split` on the source to one of: {', '.join(by_split)}."
            )
        folder = f"{data_dir.strip('/')}/" if (data_dir := by_name[chosen].get("data_dir")) else ""
        return [folder + path.removeprefix("./").replace("**/", "*") for path in by_split[split]]

    def _named_after_split(self, subset: str | None, splits: Sequence[str]) -> dict[str, Path]:
        """Without a card, a split's files have its name in theirs, and a subset is a folder."""
        folder = f"{subset}/" if subset else ""
        for split in splits:
            stems = [f"{before}{split}{after}" for before in ("", "*[-._/]") for after in ("", "[-._/0-9]*")]
            if found := self._fetch([f"{folder}{stem}.{end}" for stem in stems for end in DATA_SUFFIXES]):
                folders = sorted({name.partition("/")[0] for name in found if "/" in name})
                if len(folders) > 1:
                    raise InputError(
                        f"The dataset {self._repo} has the subsets {', '.join(folders)}. "
                        f"Name one: {{path: {self._repo}, subset: {folders[0]}}}."
                    )
                return found
        if list(splits) != ["train"]:
            return {}
        found = self._fetch([f"{folder}*.{end}" for end in DATA_SUFFIXES])
        words = {word for name in found for word in re.split(r"[^a-z]+", name.lower())}
        return {} if words.intersection(HELD_OUT_SPLITS) else found

    def _fetch(self, patterns: list[str]) -> dict[str, Path]:
        from huggingface_hub import errors, snapshot_download

        try:
            folder = Path(
                snapshot_download(
                    self._repo, repo_type="dataset", revision=self._revision, allow_patterns=patterns
                )
            )
        except (
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.HFValidationError,
        ) as error:
            raise InputError(
                f"Cannot read {self._location}: {summarize(error)} Check the name and revision, and set "
                "HF_TOKEN if the dataset is private or gated. A path on this machine may begin with ./"
            ) from None
        except Exception as error:  # the client lets its HTTP library's own errors through
            raise UnavailableError(f"Cannot download {self._location}: {summarize(error)}") from None
        # The snapshot also holds what earlier patterns fetched. This is the rule by which the client fetches.
        cached = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
        return {
            name: path
            for name, path in cached.items()
            if path.is_file() and any(fnmatchcase(name, pattern) for pattern in patterns)
            if self._pattern or not _NOT_ROWS.search(name)
        }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
