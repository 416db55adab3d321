"""Runs the checks in an order that finds the cheapest faults first."""

import asyncio
import importlib.util
from pathlib import Path

from judgeloop.check import machine
from judgeloop.check.fork import check_fork
from judgeloop.check.mirror import as_restored
from judgeloop.check.report import Report
from judgeloop_common.recipe import JudgeRecipe, Recipe


def check_recipe(recipe: Recipe, *, runs_here: bool = True) -> Report:
    """Check a whole recipe, and raise at the first fault. Call this outside any event loop.

    The error is an `InputError` or an `UnavailableError`. Unless the recipe `runs_here`, this machine
    needs neither its programs nor its disk space.
    """
    machine.require_write_access(recipe.run_dir)
    machine.require_auth_on_listeners(recipe)
    machine.require_data_files(recipe)
    missing = [name for name in machine.TRAINING_LIBRARIES if not importlib.util.find_spec(name)]
    with as_restored(recipe) as (restored, note):
        if missing:
            report = check_judge(recipe, f"they need the `train` extra, and {missing[0]} is not installed")
            check_fork(restored, report)
        else:
            report = _check_training(restored, recipe.run_dir if runs_here else None)
    if note:
        report.add("Mirror", note)
    return report


def check_judge(recipe: JudgeRecipe, why_no_more: str) -> Report:
    """Check only the judge's backends. The report gives `why_no_more` as the reason for that."""
    from judgeloop.check import judging

    report = Report()
    if recipe.algorithm.uses_judge:
        asyncio.run(judging.try_backends(recipe, report))
    report.add("Not checked", f"the model, the rows, memory and disk space: {why_no_more}")
    return report


def _check_training(recipe: Recipe, run_dir: Path | None) -> Report:
    """`run_dir` is where the run would write, or None if that is on another machine."""
    from judgeloop_store.run.manifest import data_hashes, refuse_changes, refuse_misfit

    report = Report()
    refuse_changes(recipe)
    parent_settings = check_fork(recipe, report)
    if run_dir:
        machine.require_programs(recipe)
        machine.import_services(recipe)
    from judgeloop.check import (
        algorithm,
        episodes,
        forecast,
        hardware,
        judge_context,
        judging,
        memory,
        policy,
    )
    from judgeloop.check.plan import RunPlan
    from judgeloop_store.data import load_data
    from judgeloop_store.tokenizer import PolicyTokenizer

    tokenizer = PolicyTokenizer(recipe.model)
    shape = policy.measure(recipe, tokenizer.model_config, report)
    if recipe.starts_judge:
        policy.require_judge_models(recipe)
    if tokenizer.is_plain_text:
        report.add("Template", "the model has no chat template, so it is shown each prompt as plain text")
    train, val = load_data(recipe, tokenizer)
    datasets = [train, val] if val else [train]
    plan = RunPlan(recipe, train, val)
    refuse_changes(recipe, data=data_hashes(train, val), total_steps=plan.steps)
    if parent_settings:
        refuse_misfit(recipe, parent_settings, data_hashes(train, val), plan.steps)
    policy.require_context(recipe, tokenizer.context_length, datasets)
    plan.describe(report)
    teacher_bytes = algorithm.check_teacher(recipe, tokenizer, datasets, report)
    algorithm.try_user_algorithm(recipe, train, report)
    if recipe.algorithm.uses_judge:
        tasks = asyncio.run(judging.try_tasks(recipe, train, val, report))
        forecast.warn_of_listwise_validation(tasks, report)
        asyncio.run(judge_context.require_room(plan, tokenizer, tasks, report))
    asyncio.run(episodes.try_environments(recipe, tokenizer, datasets, report))
    if recipe.algorithm.uses_judge:
        forecast.describe_judging(plan, tasks, shape.active / recipe.train.ranks, report)
    report.add("GPU memory", memory.describe_gpu_memory(recipe, shape, int(train.prompt_lengths.max())))
    report.add("Main memory", memory.describe_main_memory(recipe, shape, int(train.prompt_lengths.max())))
    needs = memory.estimate(recipe, shape, int(train.prompt_lengths.max()))
    report.memory = algorithm.with_teacher(needs, teacher_bytes, recipe)
    if run_dir:
        hardware.check_this_machine(recipe, report.memory, report)
        machine.require_disk_space(run_dir, memory.checkpoint_bytes(recipe, shape), plan.log_bytes, report)
    return report
