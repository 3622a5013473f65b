"""What a launcher tells the ranks on its node."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_easyppo.cluster.mailbox import Mailbox
from megatron_easyppo.cluster.nodes import Node
from megatron_easyppo.cluster.placement import Placement
from megatron_easyppo.cluster.remote import Listener
from megatron_easyppo.config import Config
from megatron_easyppo.runs.folder import RunFolder

if TYPE_CHECKING:
    from megatron_easyppo.runs.fingerprints import Fingerprints
    from megatron_easyppo.sampling.vllm.server import Server


@dataclass(frozen=True)
class Launch:
    work: str  # "module:function", which each rank calls with this and its World
    config: Config
    model: Path
    nodes: list[Node]
    placement: Placement
    servers: list["Server"]
    store_port: int | None  # of the head node's TCPStore; a job on one node uses a FileStore instead
    deadline: float | None
    scratch: Path  # private to this job and this node
    critic: Path | None = None  # if it does not start from `model`
    # The launchers have already hashed these files, so the ranks need not read them again.
    fingerprints: "Fingerprints | None" = None
    verified_checkpoint: Path | None = None
    listeners: list[Listener] = field(default_factory=list)  # the episode processes of the nodes after the head

    @property
    def mailbox(self) -> Mailbox:
        return Mailbox(self.scratch)

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.config.run.dir))

    def name_of(self, rank: int) -> str:
        return f"trainer rank {rank} on {self.nodes[self.placement.ranks[rank].node].name}"
