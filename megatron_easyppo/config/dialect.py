"""The YAML of configs: numbers are decimal, a repeated key is an error, and a document has a limited size."""

import math
import re
from typing import Any

import yaml

from megatron_easyppo.errors import UserError

MAX_BYTES = 2**20
# An alias counts as often as it is used, since nine lines of nested aliases can stand for a billion values.
MAX_VALUES = 10_000
MAX_DEPTH = 16
_CHARACTERS_PER_VALUE = 100

# These take their value as it is typed, where YAML would read `2024` as a number and `no` as false.
TEXT_KEYS = {
    *(f"run.{name}" for name in ("dir", "fork", "replay", "wandb_project")),
    *(f"{section}.path" for section in ("model", "critic")),
    *(f"task.{name}" for name in ("name", "reward", "reward_model", "corpus", "problems_dir", "testlib", "python")),
    "task.summary_request",
    *(f"data.{name}" for name in ("train", "eval", "prompt_key", "prompt_template", "answer_key", "source_key")),
    "advantage.estimator",
    "actor.loss",
    "critic.loss",
}

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 010 as eight, 1:30 as ninety, 1e-6 as text and 2024-07-26 as a date.
_NUMBERS = {
    "int": r"[-+]?(\d[\d_]*|0x[\da-fA-F]+)",
    "float": r"[-+]?((\d[\d_]*(\.\d*)?|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF|nan|NaN|NAN))",
}


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes, key: str) -> None:
        super().__init__(text)
        self._keys: list[str] = [key] if key else []  # the path to the value being read; "" for a list item
        self._values = 0.0
        self._sizes: dict[int, float] = {}  # of the finished nodes, by their ids

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._keys.append(index.value if isinstance(index, yaml.ScalarNode) else "")
        key, before, is_alias = ".".join(filter(None, self._keys)), self._values, self.check_event(yaml.AliasEvent)
        if len(self._keys) > MAX_DEPTH:
            raise self._error(f"{key:.80} is nested more than {MAX_DEPTH} levels deep")
        node: Any = super().compose_node(parent, index)
        if is_alias:  # an alias of an unfinished node contains itself, and so is infinitely large
            self._values += self._sizes.get(id(node), math.inf)
        else:
            is_scalar = isinstance(node, yaml.ScalarNode)
            self._values += 1 + (len(node.value) // _CHARACTERS_PER_VALUE if is_scalar else 0)
            self._sizes[id(node)] = self._values - before
            is_name = isinstance(parent, yaml.MappingNode) and index is None
            if is_scalar and (is_name or key in TEXT_KEYS) and node.tag not in (f"{_TAG}null", f"{_TAG}merge"):
                node.tag = f"{_TAG}str"
        if self._values > MAX_VALUES:
            raise self._error(f"{key:.80} is too large: a config holds at most {MAX_VALUES:,} values, aliases included")
        self._keys.pop()
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if (name := key.value if isinstance(key, yaml.ScalarNode) else key) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {name} is repeated", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        return int(node.value, 16 if "x" in node.value else 10)

    def _error(self, problem: str) -> yaml.MarkedYAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes any text that YAML 1.1 or `_Loader` would read as a number."""


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_whole_number)
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) not in (*_NUMBERS, "timestamp")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _dialect in (_Loader, _Dumper):
    for _kind, _pattern in _NUMBERS.items():
        _dialect.add_implicit_resolver(f"{_TAG}{_kind}", re.compile(f"({_pattern})$", re.ASCII), None)


def parse(text: str | bytes, origin: str, key: str = "") -> Any:
    """Parse a whole config, or the value of one `key`. Errors name `origin` as the text's source."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{origin} is too large for a config, which has at most {MAX_BYTES // 2**20} MiB")
    try:
        return _Loader(text, key).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem:.300}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {error!s:.300}") from None


def dump(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
