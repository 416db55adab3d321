"""A merged model on the Hugging Face Hub, with its model card."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, ModelCardData, errors, get_token

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError, summarize
from judgeloop_store.run import layout
from judgeloop_store.run.saved import Saved

_STALE_WEIGHTS = ["*.safetensors", "*.safetensors.index.json", "pytorch_model*", "adapter_config.json"]
"""A loader might prefer these to the new weights."""
_SETTINGS_SHOWN = (
    *("algorithm.preset", "model.tuning", "train.learning_rate", "train.prompts_per_step", "train.seed"),
)


class HubRepository:
    """The repository that a model is pushed to. Nothing public, and nobody's files, are written unasked."""

    def __init__(self, name: str, *, public: bool, replace: bool) -> None:
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            raise InputError(f"--push takes a repository as OWNER/NAME, not {name!r}.")
        if not get_token():
            raise InputError("--push needs a token that may write. Set HF_TOKEN, or run `hf auth login`.")
        self._name = name
        self._public = public
        self._replace = replace
        self._api = HfApi()

    def prepare(self) -> bool:
        """Create the repository, or raise unless it may be written. Return whether it is private."""
        with self._explaining(""):
            self._api.create_repo(self._name, private=not self._public, exist_ok=True)
            is_private = bool(self._api.model_info(self._name).private)
            files = set(self._api.list_repo_files(self._name)) - {".gitattributes"}
        if not (is_private or self._public):
            raise InputError(
                f"{self._name} is public, so everyone would get the model. Add --public, or name another."
            )
        if files and not self._replace:
            raise InputError(
                f"{self._name} has files already, such as {min(files)}. "
                "To put this model in the place of its weights and its card, add --replace."
            )
        return is_private

    def push(self, folder: Path) -> str:
        """Upload the folder in one commit, and say where it is."""
        is_private = self.prepare()  # merging may have taken long
        with self._explaining(f" The model is in {folder}: hf upload {self._name} {folder}"):
            self._api.upload_folder(
                repo_id=self._name,
                folder_path=folder,
                commit_message="Add the merged model",
                delete_patterns=_STALE_WEIGHTS if self._replace else None,
            )
        return f"{self._api.endpoint}/{self._name}, which is {'private' if is_private else 'public'}"

    @contextmanager
    def _explaining(self, advice: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client lets its HTTP library's own errors through
            kind: type[JudgeloopError] = UnavailableError
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
                kind, advice = InputError, f" See that your token may write there.{advice}"
            elif isinstance(error, errors.HFValidationError):
                kind = InputError
            raise kind(f"Cannot push to {self._name}: {summarize(error).rstrip('.')}.{advice}") from None


def model_card(name: str, base: str, saved: Saved) -> str:
    """Describe the model and its training. The card has no path, prompt or rubric of the user's."""
    on_hub = not Path(base).is_absolute()
    metadata = ModelCardData(
        base_model=base if on_hub else None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["judgeloop"],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {name.partition('/')[2]}",
        f"This is `{base if on_hub else Path(base).name}` with trained weights merged in by judgeloop.",
        "```python\nfrom transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", model="{name}", dtype="auto")\n'
        'print(generate([{"role": "user", "content": "Hello!"}]))\n```',
    ]
    if facts := _training_facts(saved):
        table = ["| | |", "| --- | --- |", *(f"| {label} | {value} |" for label, value in facts.items())]
        parts += ["## Training", "\n".join(table)]
    return "\n\n".join(parts) + "\n"


def _training_facts(saved: Saved) -> dict[str, object]:
    if not (run := saved.run):
        return {}
    number = saved.folder.name.removeprefix(layout.CHECKPOINT_PREFIX)
    step = int(number) if number.isdecimal() else run.summary.get("step")
    facts: dict[str, object] = {"Steps": step} | {f"`{key}`": run.setting(key) for key in _SETTINGS_SHOWN}
    rewards = run.rewards("val")
    if step in rewards:
        facts |= {f"Validation reward at step {at}": f"{rewards[at]:.3f}" for at in (min(rewards), step)}
    return {label: value for label, value in facts.items() if value is not None}
