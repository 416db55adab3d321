"""What a Hugging Face model's configuration says. This imports neither torch nor transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError, summarize

VISION_PROCESSORS = {
    "idefics3": "Idefics3Processor",
    "smolvlm": "Idefics3Processor",  # its own writes the same tokens, but needs num2words for videos
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_vl_moe": "Qwen3VLProcessor",
    "qwen3_5": "Qwen3VLProcessor",
    "qwen3_5_moe": "Qwen3VLProcessor",
}
"""Maps each architecture that can be shown images to its processor. In all of them an image's tokens attend
as text does. Sharing a prompt relies on that, which is not so in Gemma 3, PaliGemma or Llama 3.2 Vision."""


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the libraries' many ways of not finding or not knowing a model into one message."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"Cannot load the model {name}: there is no such folder.")
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model {name}: {summarize(error)} "
            "Give a folder or a Hugging Face Hub id, and set HF_TOKEN if the model is private."
        ) from None


def layer_configs(config: Any) -> list[Any]:
    """Return a config for each layer of a text decoder.

    Where layers differ, as in the size of Gemma 4's heads, transformers refuses to give one value for all.
    """
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * (getattr(config, "num_hidden_layers", None) or 1)


def size_in(config: Any, key: str, default: int = 0) -> int:
    """Return a size from a text decoder's config, or the largest if each layer has its own."""
    sizes = [getattr(layer, key, None) or default for layer in layer_configs(config)]
    return max(max(size) if isinstance(size, list) else int(size) for size in sizes)


def context_length(config: Any) -> int:
    """Return the most tokens that the model takes. A model without positions has no limit of its own."""
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31 - 1)
