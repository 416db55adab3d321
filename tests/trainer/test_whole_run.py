"""A run on stale samples ends with the weights that a plain loop gets from the same samples."""

import math

import pytest

from judgeloop_common.recipe import Recipe, load_recipe
from tests.support import character_grader
from tests.support.runs import run, step_logs, write_recipe


def replay(run_dir):
    """Train on the run's log with transformers, PEFT and torch's AdamW.

    Return each step's gradient norm, the largest error in a logged logprob under the version that the log
    names, and the error in the run's change of the weights, relative to that change.
    """
    import peft
    import torch
    from safetensors.torch import load_file

    from judgeloop_trainer.algorithm.batch import Completion, PromptGroup
    from tests.support.reference import load_reference, reference_backward, reference_logprobs, relative_error

    recipe, logs = load_recipe(Recipe, run_dir / "recipe.yaml", []), step_logs(run_dir)
    train, lora, temperature = recipe.train, recipe.model.lora, recipe.rollout.temperature
    base = load_reference(recipe.model.name)
    torch.manual_seed(train.seed)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0)
    first = {name: tensor.clone() for name, tensor in peft.get_peft_model_state_dict(model).items()}
    every_group = [group for log in logs for group in log.groups.values()]
    norms, logprob_errors = [], []

    for version, log in enumerate(logs):
        for group in every_group:
            if samples := [sample for sample in group.in_order() if sample.version == version]:
                with torch.no_grad():
                    rows = reference_logprobs(
                        model, group.prompt_ids, [s.tokens for s in samples], temperature
                    )
                logprob_errors += [
                    abs(row.numpy() - sample.logprobs).max()
                    for row, sample in zip(rows, samples, strict=True)
                ]

        groups = []
        for group in log.groups.values():
            samples = group.in_order()
            mean = sum(sample.reward for sample in samples) / len(samples)
            completions = [Completion(s.tokens, s.logprobs, advantage=s.reward - mean) for s in samples]
            groups.append(PromptGroup(group.prompt_ids, completions))
        tokens = sum(len(completion.tokens) for group in groups for completion in group.completions)
        for gradient in reference_backward(model, groups, temperature=temperature).values():
            gradient /= tokens
        norms.append(torch.nn.utils.clip_grad_norm_(trained, train.max_grad_norm).item())
        cosine = (1 + math.cos(math.pi * version / (len(logs) - 1))) / 2
        share = train.final_rate_share + (1 - train.final_rate_share) * cosine
        optimizer.param_groups[0]["lr"] = train.learning_rate * share
        optimizer.step()
        optimizer.zero_grad()

    assert len(logprob_errors) == sum(len(group.samples) for group in every_group)
    ends = load_file(run_dir / "adapter/adapter_model.safetensors"), peft.get_peft_model_state_dict(model)
    changes = ({name: end[name] - first[name] for name in end} for end in ends)
    return norms, max(logprob_errors), relative_error(*changes)


@pytest.mark.story
def test_a_run_on_stale_samples_ends_with_the_weights_of_a_plain_loop(tiny_model, tmp_path):
    recipe = write_recipe(
        tmp_path,
        tiny_model,
        val_rows=0,
        model={"device": "cpu"},
        judge={"tasks": {"task": {"grader": "python", "file": character_grader.__file__}}},
        rollout={"engine": "embedded", "temperature": 0.8},
        train={"steps": 6, "max_staleness": 1, "schedule": "cosine", "final_rate_share": 0.3},
    )
    steps = run(recipe)

    assert max(step["logprob_gap"] for step in steps) > 1e-2, "no sample was stale enough to show anything"
    norms, logprob_error, weight_error = replay(tmp_path / "run")
    assert [step["grad_norm"] for step in steps] == pytest.approx(norms, rel=1e-3)
    assert logprob_error < 1e-3
    assert weight_error < 1e-2
