"""What `check` estimates of a model's memory, with no data and no judge."""

from transformers import AutoConfig

from judgeloop.check import memory, policy
from judgeloop.check.report import Report
from judgeloop_common.recipe import Recipe, load_recipe
from tests.support.runs import write_recipe


def checked_shape(folder, model, *overrides):
    """The recipe, the model's shape and the report, once `check` has looked at the model."""
    recipe, report = load_recipe(Recipe, write_recipe(folder, model), list(overrides)), Report()
    return recipe, policy.measure(recipe, AutoConfig.from_pretrained(model), report), report


def estimated_memory(folder, model, prompt, answer, samples, *overrides):
    """For steps of one group, under an adapter of the learner's default rank."""
    group = "train.prompts_per_step=1", f"train.group_size={samples}", f"rollout.max_new_tokens={answer}"
    recipe, shape, _ = checked_shape(folder, model, "model.lora.rank=16", *group, *overrides)
    return memory.estimate(recipe, shape, prompt)
