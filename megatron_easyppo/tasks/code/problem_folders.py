"""A Frontier-CS problem's folder: its config.yaml, its judging program and its cases."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

_SECONDS = {"s": 1, "ms": 1e-3}
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "kb": 2**10, "mb": 2**20, "gb": 2**30}


@dataclass(frozen=True)
class Case:
    input: Path
    answer: Path
    cpu_seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class ProblemFolder:
    is_interactive: bool
    judge: Path  # the source of its checker, or of its interactor
    cases: list[Case]

    @classmethod
    def read(cls, folder: Path) -> "ProblemFolder":
        """Read the folder's config.yaml. Unknown keys are ignored, since published configs have some."""
        path = folder / "config.yaml"
        try:
            config = yaml.safe_load(path.read_bytes())
            if (kind := config.get("type") or "default") not in ("default", "interactive"):
                raise ValueError(f"the type must be default or interactive, not {kind}")
            judge = (config.get("interactor") or "interactor.cc") if kind == "interactive" else config.get("checker")
            if not (cases := _cases(config, folder / "testdata")):
                raise ValueError("it lists no cases")
            return cls(kind == "interactive", folder / (judge or "chk.cc"), cases)
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
        except KeyError as error:
            raise ValueError(f"{path} lacks the key {error}") from None
        except (yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a problem's config: {error}") from None

    def require_files(self) -> None:
        for path in [self.judge, *(path for case in self.cases for path in (case.input, case.answer))]:
            if not path.is_file():
                raise ValueError(f"the problem lacks {path}")


def _cases(config: dict[str, Any], data: Path) -> list[Case]:
    def numbered(number: int, side: str, suffix: str) -> str:
        return f"{config.get(f'{side}_prefix') or ''}{number}{config.get(f'{side}_suffix') or suffix}"

    cases, counted = [], 0
    for subtask in config["subtasks"]:
        if "n_cases" in subtask:
            numbers = range(counted + 1, counted + subtask["n_cases"] + 1)
            listed = [{"input": numbered(n, "input", ".in"), "output": numbered(n, "output", ".ans")} for n in numbers]
            counted += subtask["n_cases"]
        else:
            listed = subtask["cases"]
        for case in listed:
            levels = [case, subtask, config, {"time": "1s", "memory": "256m"}]
            answer = data / re.sub(r"\.out$", ".ans", case["output"])
            answer = answer if answer.exists() else data / case["output"]
            seconds, size = _limit(levels, "time", _SECONDS), _limit(levels, "memory", _BYTES)
            cases.append(Case(data / case["input"], answer, seconds, int(size)))
    return cases


def _limit(levels: list[dict[str, Any]], name: str, units: dict[str, Any]) -> float:
    value = next(level[key] for level in levels for key in (f"{name}_limit", name) if level.get(key))
    # Frontier-CS's judge reads a bare number as nanoseconds or bytes, which its author will not have meant.
    if not (match := re.fullmatch(r"([\d.]+)\s*([a-z]+)", str(value).lower())) or match[2] not in units:
        raise ValueError(f"{name} is {value!r}; give it with one of the units {', '.join(units)}")
    return float(match[1]) * units[match[2]]
