"""vLLM's CPU kernel for experts ignores which of them a worker holds, as its GPU kernels do not.

A server that names `Extension` in --worker-extension-cls imports this in each worker, which then heeds that.
"""

from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


def apply_own_experts(self, *, topk_weights, topk_ids, expert_map, apply=CPUUnquantizedExperts.apply, **others):
    own = expert_map[topk_ids].to(topk_ids.dtype)  # -1 for another worker's expert
    apply(self, topk_weights=topk_weights * (own >= 0), topk_ids=own.clamp(min=0), expert_map=None, **others)


CPUUnquantizedExperts.apply = apply_own_experts


class Extension:
    pass
