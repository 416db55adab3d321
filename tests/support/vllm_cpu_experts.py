"""A worker extension for mixtures of experts on vLLM 0.32's CPU build. vLLM's own Python imports it.

That build packs experts into its kernel's layout when it starts, but not after it has reloaded them.
And with LoRA on it picks a GPU's kernel for them, even if no adapter may touch them.
"""

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

_init, _set_up = UnquantizedFusedMoEMethod.__init__, UnquantizedFusedMoEMethod._setup_kernel


def _init_without_lora(self, moe):
    moe.is_lora_enabled = False
    _init(self, moe)


def _set_up_and_pack(self, layer, w13, w2):
    reloaded = self.moe_kernel is not None
    _set_up(self, layer, w13, w2)
    if reloaded:
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)


UnquantizedFusedMoEMethod.__init__ = _init_without_lora
UnquantizedFusedMoEMethod._setup_kernel = _set_up_and_pack


class Extension:
    pass
