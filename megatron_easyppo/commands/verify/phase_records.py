"""What a rehearsal's ranks record of each phase. The launcher reads it too, so this module imports no Megatron."""

from dataclasses import dataclass, field
from pathlib import Path

from megatron_easyppo.runs.folder import RunFolder, read_lines

# A batch that fills the samplers once takes as long as a real one. For a larger one, the time is scaled.
_RESPONSES_FOR_A_GPU, _RESPONSES_FOR_A_CPU = 64, 32


@dataclass
class Phase:
    name: str
    seconds: float = 0.0
    peak_bytes: int = 0  # on the fullest rank
    facts: dict[str, float] = field(default_factory=dict)


def most_responses(gpus: int) -> int:
    return _RESPONSES_FOR_A_GPU * gpus or _RESPONSES_FOR_A_CPU


def read_phases(run: RunFolder) -> dict[str, Phase]:
    return {line["name"]: Phase(**line) for line in read_lines(phases_file(run))}


def phases_file(run: RunFolder) -> Path:
    return run.logs / "phases.jsonl"
