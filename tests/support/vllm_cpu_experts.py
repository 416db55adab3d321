"""A worker extension that mends a fault of vLLM 0.32's CPU build. It is imported by vLLM's own Python.

That build packs experts into its kernel's layout when it starts, but not after it has reloaded them.
"""

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

_set_up = UnquantizedFusedMoEMethod._setup_kernel


def _set_up_and_pack(self, layer, w13, w2):
    reloaded = self.moe_kernel is not None
    _set_up(self, layer, w13, w2)
    if reloaded:
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)


UnquantizedFusedMoEMethod._setup_kernel = _set_up_and_pack


class Extension:
    pass
