"""The code in a response."""

import re

_FENCED = re.compile(r"(^[ \t]+)?```(?: ?[\w+#]*[ \t\r]*\n|(?:cpp|c\+\+|python) )?(.*?)```", re.DOTALL | re.MULTILINE)


def unfenced(text: str, preferred: str = "") -> str:
    """The longest fenced block, first of those that match `preferred`; or the whole text if there is none."""
    blocks = [re.sub(f"(?m)^{indent}", "", block) for indent, block in _FENCED.findall(text)]
    return max(blocks, key=lambda block: (bool(re.search(preferred, block)), len(block)), default=text)


def submitted_code(response: str, preferred: str = "") -> str:
    return unfenced(response.rpartition("</think>")[2], preferred)
