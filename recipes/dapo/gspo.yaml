# baseline.yaml with one ratio for each sample, and the far narrower clip that goes with it.
# Not run.

extends: baseline.yaml
algorithm: {preset: gspo, reduction: sequence_mean, clip_low: 3e-4, clip_high: 4e-4}
