"""Passes over prompts that stay flat, so that no samples or verdicts are spent on them.

A flat group has equal rewards, and teaches nothing. Use it with: algorithm: {file: skip_flat_prompts.py}
"""

FLAT_TIMES = 2
"""A prompt is skipped once its last so many groups were flat."""
REST_EPOCHS = 2
"""After so many skips it is tried again, since the policy has changed."""


def skip(history):
    """`history` has the prompt's rewards each time that it was drawn, and none where it was skipped."""
    tried = [rewards for rewards in history if rewards][-FLAT_TIMES:]
    stays_flat = len(tried) == FLAT_TIMES and all(min(rewards) == max(rewards) for rewards in tried)
    return stays_flat and any(history[-REST_EPOCHS:])
