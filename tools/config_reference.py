"""Rewrites the tables of docs/configuration.md from the schema."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from megatron_easyppo.config import Config

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
MARK = "<!-- The rest is written by tools/config_reference.py. -->\n"


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    text = json.dumps(field.default).replace('"', "")
    return "`{}`".format(re.sub(r"e-0+", "e-", text))


def table(section: str, model: Any) -> str:
    lines = [
        f"\n## {section.replace('_', ' ').capitalize()}\n",
        " ".join(model.__doc__.split()),
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
    ]
    for name, field in model.model_fields.items():
        meaning = " ".join(field.description.split())
        lines.append(f"| `{section}.{field.alias or name}` | {default_of(field)} | {meaning} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    tables = (table(section, field.annotation) for section, field in Config.model_fields.items())
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
