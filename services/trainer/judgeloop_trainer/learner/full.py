"""Full fine-tuning: every weight of the language model is trained, and written as a Hugging Face folder."""

import shutil
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from judgeloop_common.errors import summarize
from judgeloop_trainer.learner import ranks
from judgeloop_trainer.learner.messages import WEIGHT_SHARDS
from judgeloop_trainer.learner.sharding import language_parameters, load_shards, save_shards


class FullWeights:
    """The model must be in float32: in 16 bits most updates would be rounded away."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        for parameter in language_parameters(model):
            parameter.requires_grad_()

    def write(self, folder: Path) -> None:
        """As a model that an engine loads, in the format that it computes in."""
        tensors = ranks.gather(self._model.state_dict(), self._dtype)
        if ranks.is_first():
            write_model(self._model, folder, tensors)

    def save(self, folder: Path) -> None:
        save_shards(self._trained(), folder / WEIGHT_SHARDS)

    def load(self, folder: Path) -> None:
        load_shards(self._trained(), folder / WEIGHT_SHARDS)

    def _trained(self) -> dict[str, Tensor]:
        return {name: each.detach() for name, each in self._model.named_parameters() if each.requires_grad}


def write_model(model: Any, folder: Path, tensors: dict[str, Tensor] | None = None) -> None:
    """With `tensors` in the place of its own."""
    dtype = next(iter(tensors.values())).dtype if tensors else model.dtype
    # transformers loads generation settings that it refuses to save, such as a temperature without do_sample.
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=tensors, max_shard_size="5GB")
    except safetensors.SafetensorError as error:
        raise OSError(None, summarize(error), str(folder)) from None
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
    model.config.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # safetensors writes them for their owner alone
        shutil.copymode(folder / "config.json", weights)
