"""Speculative decoding with a model's own multi-token prediction (MTP) head."""

from pathlib import Path

from safetensors.torch import save_file

from megatron_easyppo.config.sections import RolloutConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.sampling.vllm.server import AskServers, Server
from megatron_easyppo.weights.folder import ModelFolder

_HEAD_PREFIX = "mtp."
_DRAFTED, _ACCEPTED = "vllm:spec_decode_num_draft_tokens_total", "vllm:spec_decode_num_accepted_tokens_total"


def require_an_mtp_head(model: ModelFolder, config: RolloutConfig) -> None:
    if not config.speculative_tokens:
        return
    may_have_one = not model.architecture.is_foreign and _HEAD_PREFIX in model.architecture.family.untrained
    if not may_have_one or not any(name.startswith(_HEAD_PREFIX) for name, _ in model.weights.untrained()):
        raise UserError(
            f"rollout.speculative_tokens needs a Qwen3.5 with its MTP head, but {model.root} has no such tensors "
            f"({_HEAD_PREFIX}*). transformers leaves them out when it saves a model"
        )


def write_draft(model: ModelFolder, folder: Path) -> None:
    """Write the MTP head as a model folder. vLLM gives it the policy's embedding and output layer."""
    folder.mkdir(exist_ok=True)
    model.copy_description(folder)
    head = {name: tensor for name, tensor in model.weights.untrained() if name.startswith(_HEAD_PREFIX)}
    save_file(head, folder / "model.safetensors")


class AcceptanceRate:
    """The share of the drafted tokens that the policy has accepted."""

    def __init__(self, servers: list[Server], ask: AskServers) -> None:
        self._servers = servers
        self._ask = ask
        self._counts = (0.0, 0.0)

    async def metrics(self) -> dict[str, float]:
        """The acceptance rate since the last call, or nothing if no token has been drafted since."""
        by_server = await self._ask(self._servers, "statistics", _DRAFTED, _ACCEPTED)
        drafted, accepted = (sum(counts.get(name, 0) for counts in by_server) for name in (_DRAFTED, _ACCEPTED))
        (drafted_before, accepted_before), self._counts = self._counts, (drafted, accepted)
        if drafted == drafted_before:
            return {}
        return {"rollout/draft_acceptance_rate": (accepted - accepted_before) / (drafted - drafted_before)}
