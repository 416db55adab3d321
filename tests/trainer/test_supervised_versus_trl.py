"""Supervised losses and gradients against TRL's own SFTTrainer, from the same rows and adapter."""

import json

import pytest

from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_trainer import service
from tests.support.models import CHAT_TEMPLATE, save_random_adapter, tiny_tokenizer
from tests.support.runs import read_lines, write_recipe
from tests.trainer.test_supervised import conversation

# TRL finds an answer only by markers. These end where judgeloop's loss does, after the end of turn.
MARKED_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ m.content }}<|im_end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '' }}",
)


@pytest.mark.slow
async def test_losses_gradients_and_weights_are_trls(tiny_model, tmp_path):
    import torch
    from datasets import Dataset
    from safetensors.torch import load_file
    from trl import SFTConfig, SFTTrainer

    from tests.support.reference import load_reference

    rows = [{"messages": conversation(number)["messages"]} for number in range(12)]
    adapter = save_random_adapter(tiny_model, tmp_path / "adapter")
    train = {"prompts_per_step": 4, "learning_rate": 1e-3}
    path = write_recipe(
        tmp_path,
        tiny_model,
        val_rows=0,
        model={"adapter": str(adapter), "device": "cpu"},
        data={"shuffle": False, "val": "train.jsonl"},
        algorithm={"preset": "sft"},
        train=train,
    )
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    await service.serve(load_recipe(Recipe, path, ["trainer.http_port=0"]))

    config = SFTConfig(
        output_dir=str(tmp_path / "trl"),
        assistant_only_loss=True,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=12,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    trl = SFTTrainer(
        load_reference(tiny_model, adapter),
        config,
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(chat_template=MARKED_TEMPLATE),
    )
    trl.train()
    theirs, ours = trl.state.log_history[:3], read_lines(tmp_path / "run/metrics.jsonl")
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in theirs], rel=1e-4)
    held_out = read_lines(tmp_path / "run/validation.jsonl")[-1]["loss"]
    assert held_out == pytest.approx(trl.evaluate()["eval_loss"], rel=1e-4)

    # AdamW's first moments are a weighted sum of all three steps' gradients, entry by entry.
    weights, moments = (
        load_file(tmp_path / "run/adapter/adapter_model.safetensors"),
        _moments(tmp_path / "run"),
    )
    trained = {name: each for name, each in trl.model.named_parameters() if each.requires_grad}
    assert len(trained) == len(weights) == len(moments)
    for name, parameter in trained.items():
        torch.testing.assert_close(weights[name.replace(".default", "")], parameter.data, atol=1e-4, rtol=0)
        own = moments[name.removeprefix("base_model.model.")]
        torch.testing.assert_close(own, trl.optimizer.state[parameter]["exp_avg"], atol=1e-6, rtol=1e-3)


def _moments(run_dir):
    from safetensors.torch import load_file

    [file] = run_dir.glob("checkpoints/global_step_3/optimizer/*.safetensors")
    state = load_file(file)
    return {name.removesuffix("/exp_avg"): each for name, each in state.items() if name.endswith("/exp_avg")}
