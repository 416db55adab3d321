# dynamic.yaml with a penalty that rises over an answer's last 3,072 tokens.
# Not run.

extends: dynamic.yaml
algorithm:
  overlong_shaping: {max_tokens: 12288, ramp_tokens: 3072}
