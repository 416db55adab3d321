"""The adapter that a user means by a run, a checkpoint or a PEFT folder."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.files import read_text
from judgeloop_common.peft_files import CONFIG_FILE, WEIGHTS_FILE
from judgeloop_trainer.research.runs import is_run, pick_checkpoint


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    config_json: str
    base: str | None
    """The model that it was trained on, if it says."""
    rank: int

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS_FILE

    @property
    def run(self) -> Path | None:
        return next(filter(is_run, self.folder.parents[:2]), None)

    def count_parameters(self) -> int:
        """From the file's header alone."""
        try:
            with safe_open(self.weights, "numpy") as file:
                return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {self.weights}: {summarize(error)}") from None


def find_adapter(source: Path, checkpoint: str | None) -> SavedAdapter | None:
    """None if `source` is neither a run nor an adapter, and so may be a whole model."""
    if is_run(source):
        return read_adapter(pick_checkpoint(source, checkpoint or "latest"))
    if checkpoint:
        raise InputError(f"--checkpoint picks from a run, but {source} is not a run's folder.")
    return read_adapter(source) if (source / CONFIG_FILE).exists() else None


def read_adapter(folder: Path) -> SavedAdapter:
    path = folder / CONFIG_FILE
    text = read_text(path, "adapter's settings")
    try:
        config = json.loads(text)
        if config["peft_type"] != "LORA":
            raise InputError(f"{folder} is a {config['peft_type']} adapter, not LoRA.")
        if min([config["lora_alpha"], *(config.get("alpha_pattern") or {}).values()]) <= 0:
            raise InputError(f"{path}: lora_alpha must be above 0. Set the value that it was trained with.")
        adapter = SavedAdapter(
            folder.resolve(), text, config.get("base_model_name_or_path"), int(config["r"])
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a PEFT configuration with peft_type, r and lora_alpha.") from None
    if not adapter.weights.is_file():
        raise InputError(f"{folder} has no {WEIGHTS_FILE}.")
    return adapter
