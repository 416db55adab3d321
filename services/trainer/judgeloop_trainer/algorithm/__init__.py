"""From scored groups to a loss.

base             `Algorithm`: what the loop and the learner ask of one
policy_gradient  the algorithm behind every preset. A new loss is a subclass there
user_file        a recipe's `algorithm.file`, whose functions replace parts of a preset
advantages       the arithmetic of baselines
batch            what the learner is given to compute
batching         from scored groups to rounds of micro-batches
schedule         the length of a run, and its learning rate

The coordinator imports these without torch, and the learner without pydantic.
"""
