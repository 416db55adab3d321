# both.yaml with a judge of your own: Qwen3-32B on vLLM. Four GPUs, two of them the judge's.
# Not run.

extends: both.yaml
judge:
  backend:
    kind: vllm
    model: Qwen/Qwen3-32B
    thinking: false
    vllm: {max_model_len: 16384, tensor_parallel: 2}
