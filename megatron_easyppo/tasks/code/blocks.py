"""The code in a response."""

import re

_FENCED = re.compile(r"```(?:[\w+#]*[ \t\r]*\n|(?:cpp|c\+\+|python) )?(.*?)```", re.DOTALL)


def unfenced(text: str) -> str:
    """The longest fenced block, or the whole text if there is none."""
    return max(_FENCED.findall(text), key=len, default=text)


def submitted_code(response: str) -> str:
    return unfenced(response.rpartition("</think>")[2])
