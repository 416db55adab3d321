"""The recipe's `data` section."""

from pydantic import PositiveInt

from judgeloop_common.recipe.base import RecipePath, Section


class DataConfig(Section):
    train: RecipePath
    """The training rows."""
    val: RecipePath | None = None
    """Held-out rows, scored before and after training."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts are left out, and counted."""
