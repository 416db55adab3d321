"""The recipe's `model` section."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, TypeAdapter, model_validator

from judgeloop_common.recipe.base import DType, ModelName, RecipePath, Section
from judgeloop_common.recipe.run_result import is_run_folder, settings_from_run


class LoraConfig(Section):
    """The shape of the LoRA adapter that is trained."""

    rank: int = Field(16, ge=1, le=512)
    """The adapter's rank."""
    alpha: PositiveFloat = 32
    """The adapter's output is scaled by alpha / rank."""
    target_modules: list[str] | None = Field(None, min_length=1)
    """Names of the linear layers to adapt, such as q_proj. By default all but the output layer,
    or in a mixture of experts those of attention. Add `experts` to adapt every expert too."""


class ModelConfig(Section):
    """The policy: its weights and tokenizer, and which part of it is trained."""

    name: ModelName
    """A Hugging Face Hub id, a model's folder, or a finished run's folder to start from its result."""
    tuning: Literal["lora", "full"] = "lora"
    """Train an adapter, or all weights. A vision model's image encoder stays frozen in both."""
    lora: LoraConfig = LoraConfig()
    """The adapter that is trained."""
    adapter: RecipePath | None = None
    """A PEFT LoRA folder to start from. Its rank, alpha and layers take the place of `lora`."""
    tokenizer: ModelName | None = None
    """The tokenizer's Hub id or folder. By default the model's own."""
    chat_template: RecipePath | None = None
    """A Jinja file that replaces the tokenizer's chat template."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    dtype: DType = "auto"
    """The format to compute in: `auto` is bfloat16 on CUDA and float32 elsewhere. Trained weights are
    kept in float32."""
    quantization: Literal["nf4"] | None = None
    """Hold the frozen linear layers in 4 bits (QLoRA). Needs the `quantize` extra."""
    device: str = "auto"
    """The torch device of the learner and the embedded engine: `auto` is CUDA if there is one, else cpu."""

    @model_validator(mode="before")
    @classmethod
    def _start_from_a_run(cls, data: Any) -> Any:
        try:
            name = TypeAdapter(ModelName).validate_python(data["name"])
        except (KeyError, TypeError, ValueError):  # the field's own validation says what is wrong
            return data
        return settings_from_run(Path(name), data) if is_run_folder(name) else data

    @model_validator(mode="after")
    def _full_tuning_needs_plain_weights(self) -> Self:
        if self.tuning == "full" and self.adapter:
            raise ValueError("`tuning: full` takes no `adapter`. Fold it in first, with `judgeloop merge`.")
        if self.tuning == "full" and self.quantization:
            raise ValueError("4-bit weights cannot be trained. Remove `quantization`, or set `tuning: lora`.")
        return self
