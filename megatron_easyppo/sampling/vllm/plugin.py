"""The code that vLLM's own processes load: a guard for every route, and the entry point for our weight receivers."""

import os
import secrets
from typing import Any

from megatron_easyppo.config.secrets import keep_secrets_out_of_logs

# vLLM's own key would leave the weight and control routes open. The environment keeps this one out of `ps` and logs.
SECRET_VARIABLE = "EASYPPO_SERVER_SECRET"
# vLLM's name for each transport's receiver. The first two are its own.
RECEIVERS = {"ipc": "ipc", "nccl": "nccl", "files": "easyppo_files", "gloo": "easyppo_gloo"}


def register() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    keep_secrets_out_of_logs()  # vLLM logs its arguments
    for transport, receiver in {"files": "FileReceiver", "gloo": "GlooReceiver"}.items():
        WeightTransferEngineFactory.register_engine(
            RECEIVERS[transport], "megatron_easyppo.sampling.vllm.receiver", receiver
        )


class RequireSecret:
    """ASGI middleware that refuses every request without the job's secret."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[SECRET_VARIABLE]}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.responses import PlainTextResponse

        offered = dict(scope.get("headers", ())).get(b"authorization", b"")
        allowed = scope["type"] == "lifespan" or secrets.compare_digest(offered, self._expected)
        await (self._app if allowed else PlainTextResponse("Unauthorized", 401))(scope, receive, send)
