"""What to tell a user about a key that a section does not have."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

_CLOSE = 0.75
"""difflib's ratio from which a key is taken for a misspelling."""
_MOST_LISTED = 5

_THEIR_NAMES = {
    "run_dir": "output_dir default_local_dir",
    "model.name": "model_name_or_path model.path",
    "model.tuning": "use_peft peft_config",
    "model.lora.rank": "lora_r lora_rank lora.r",
    "model.lora.alpha": "lora_alpha",
    "model.lora.target_modules": "lora_target_modules target_modules",
    "model.dtype": "bf16 torch_dtype",
    "model.quantization": "load_in_4bit",
    "data.train": "train_files train_dataset dataset_name",
    "data.val": "val_files eval_dataset data.test data.validation",
    "data.fields.prompt": "prompt_key",
    "data.max_prompt_tokens": "max_prompt_length",
    "data.chat_template_args": "chat_template_kwargs apply_chat_template_kwargs",
    "data.shuffle": "shuffle_dataset",
    "rollout.engine": "use_vllm rollout.name",
    "rollout.max_new_tokens": "max_completion_length max_response_length max_new_tokens max_tokens",
    "rollout.temperature": "temperature",
    "rollout.top_p": "top_p",
    "rollout.vllm.gpu_memory_share": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "rollout.vllm.tensor_parallel": "tensor_model_parallel_size vllm_tensor_parallel_size",
    "judge.tasks": "reward_funcs custom_reward_function reward_model",
    "algorithm.preset": "adv_estimator loss_type loss_mode",
    "algorithm.kl_coef": "beta kl_loss_coef use_kl_loss use_kl_in_reward kl_ctrl",
    "algorithm.entropy_coef": "entropy_coeff",
    "algorithm.clip_low": "epsilon clip_ratio clip_ratio_low",
    "algorithm.clip_high": "epsilon_high clip_ratio_high",
    "algorithm.ratio": "importance_sampling_level",
    "algorithm.reduction": "loss_agg_mode",
    "algorithm.divide_by_std": "scale_rewards norm_adv_by_std_in_grpo",
    "algorithm.updates_per_step": "ppo_mini_batch_size steps_per_generation",
    "algorithm.dynamic_sampling": "filter_groups",
    "algorithm.overlong_filter": "mask_truncated_completions",
    "train.steps": "max_steps total_training_steps steps",
    "train.epochs": "num_train_epochs total_epochs epochs",
    "train.prompts_per_step": "train_batch_size batch_size generation_batch_size gradient_accumulation_steps",
    "train.group_size": "num_generations rollout.n group_size",
    "train.seed": "seed",
    "train.learning_rate": "learning_rate lr",
    "train.schedule": "lr_scheduler_type warmup_style",
    "train.warmup_share": "warmup_ratio warmup_steps lr_warmup_steps lr_warmup_steps_ratio",
    "train.weight_decay": "weight_decay",
    "train.max_grad_norm": "max_grad_norm grad_clip",
    "train.micro_batch_tokens": (
        "per_device_train_batch_size ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu"
    ),
    "train.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "train.ranks_per_node": "n_gpus_per_node",
    "train.nodes": "nnodes",
    "train.save_every": "save_steps save_freq",
    "train.keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "train.val_every": "eval_steps test_freq",
    "train.val_samples": "num_generations_eval val_kwargs.n",
    "tracking": "report_to logger",
    "tracking.wandb.project": "project_name",
}
"""For each of our keys, what TRL and verl set in its place. A name with a dot includes its parent's."""
OUR_KEYS = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}

_TRAINING_SECTIONS = {
    **dict.fromkeys(("JudgeRecipe", "RolloutRecipe", "Recipe"), ""),
    "ModelConfig": "model",
    "LoraConfig": "lora",
    "DataConfig": "data",
    "RolloutConfig": "rollout",
    "VllmConfig": "vllm",
    "AlgorithmConfig": "algorithm",
    "TrainConfig": "train",
    "Listener": "trainer",
}
"""The keys of the sections in which those names mean what they mean to other trainers, by class."""


def advice_on(key: str, value: Any, section: str, valid: Collection[str]) -> str:
    """Name our key for another trainer's, or the key that was misspelt, or else what the section takes."""
    if section in _TRAINING_SECTIONS:
        found = dict(_translations(_TRAINING_SECTIONS[section], key, value))
        if found:
            listed = [f"for `{theirs}`, set `{ours}`" for theirs, ours in found.items()][:_MOST_LISTED]
            return f"Here, {'; '.join(listed)}."
    if nearest := difflib.get_close_matches(key.lower(), valid, n=1, cutoff=_CLOSE):
        return f"The nearest valid key is `{nearest[0]}`."
    return f"The valid keys are {', '.join(valid)}." if valid else "It takes none."


def _translations(parent: str, key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Look inside the value too, since verl's keys lie deep below one that we do not have."""
    if ours := OUR_KEYS.get(f"{parent}.{key}") or OUR_KEYS.get(key):
        yield key, ours
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _translations(key, str(name), inner)
