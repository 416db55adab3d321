"""The recipe: one YAML file, validated by one schema."""

from judgeloop_common.recipe.loading import dump_recipe, load_recipe
from judgeloop_common.recipe.schema import JudgeRecipe, Recipe, RolloutRecipe

__all__ = ["JudgeRecipe", "Recipe", "RolloutRecipe", "dump_recipe", "load_recipe"]
