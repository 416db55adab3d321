# baseline.yaml with a higher upper clip, and with groups that have no reward spread replaced.
# Not run.

extends: baseline.yaml
algorithm: {preset: dapo, clip_high: 0.4}
