"""judgeloop and TRL's two GRPO trainers on the same recipe, judge and cores."""
