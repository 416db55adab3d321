"""judgeloop and TRL's GRPOTrainer on the same recipe, judge and cores."""
