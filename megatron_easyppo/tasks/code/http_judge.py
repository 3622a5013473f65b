"""Judging a C++ program on Frontier-CS's own judge server."""

import math
import time
from functools import cached_property
from statistics import fmean
from typing import Any

from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.services import request_json, server_lock, with_route

_REQUEST_SECONDS = 20
_VERDICT_SECONDS = 300  # the wait for a verdict, for every _SUBMISSIONS that may be queued at the judge
_SUBMISSIONS = 16
_LOCK_WAIT_SECONDS = 300  # allowed for the submissions of other workers, each of which takes milliseconds
_LONGEST_POLL_SECONDS = 2
# Where a program fails, the server takes its score from the first "Ratio: " on the program's own stderr.
# This prints one first, before any constructor, and then closes the stream.
_PRELUDE = r"""extern "C" int dprintf(int, const char*, ...);
extern "C" int close(int);
static void easyppo_forfeit() { dprintf(2, "Ratio: 0 (the program failed)\n"); close(2); }
__attribute__((used, section(".preinit_array"))) static void (*easyppo_first)() = easyppo_forfeit;
#line 1
"""


class HttpJudge:
    def __init__(self, url: str, concurrency: int) -> None:
        self._url = url
        self._verdict_seconds = _VERDICT_SECONDS * math.ceil(concurrency / _SUBMISSIONS)

    @cached_property
    def _names(self) -> set[str]:
        try:
            return {str(each["id"] if isinstance(each, dict) else each) for each in self._ask("/problems")["problems"]}
        except (LookupError, TypeError):
            raise UserError(
                f"{with_route(self._url, '/problems')} did not answer as a Frontier-CS judge does"
            ) from None

    def describe(self) -> str:
        return f"the judge at {self._url} has {len(self._names)} problems"

    def require(self, name: str) -> None:
        """Refuse a problem that the judge lacks, since submitting it would end one of the server's workers for good."""
        if name not in self._names:
            raise ValueError(f"the judge at {self._url} has no problem {name!r}")

    def longest_seconds(self, name: str) -> float:
        return _LOCK_WAIT_SECONDS + self._verdict_seconds + 2 * _REQUEST_SECONDS

    def judge(self, name: str, code: str) -> dict[str, float]:
        result = self._result(self._submit(name, code))
        if result["status"] == "done":
            return {"score": fmean(map(_case_score, result["cases"])), "compiled": True}
        if str(result.get("error")).removeprefix("Error: ").startswith("compile failed"):
            return {"score": 0, "compiled": False}
        raise ConnectionError(f"the judge at {self._url} failed on problem {name}: {result.get('error')!s:.300}")

    def _submit(self, name: str, code: str) -> int:
        """Submit the code under a lock, since the server can give two simultaneous submissions the same number."""
        with server_lock(self._url):
            return self._ask("/submit", {"pid": name, "lang": "cpp", "code": _PRELUDE + code})["sid"]

    def _result(self, submission: int) -> dict[str, Any]:
        """Poll for a submission's verdict. The server returns it only once, and then forgets it."""
        deadline, pause = time.monotonic() + self._verdict_seconds, 0.1
        while time.monotonic() < deadline:
            time.sleep(pause)
            try:
                if (result := self._ask(f"/result/{submission}"))["status"] in ("done", "error"):
                    return result
            except UserError as error:  # a server that was restarted
                raise ConnectionError(f"the judge lost a submission: {error}") from None
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        raise TimeoutError(f"the judge at {self._url} gave no verdict within {self._verdict_seconds} s")

    def _ask(self, route: str, body: Any = None) -> Any:
        return request_json(with_route(self._url, route), body, timeout=_REQUEST_SECONDS)


def _case_score(case: dict[str, Any]) -> float:
    """A test case's score. It is 0 if the server may have taken it from a "Ratio" in the contestant's own output."""
    is_rejected = case.get("msg", "").startswith(("wrong ", "FAIL ", "unexpected eof"))
    return 0 if is_rejected or "Ratio" in case.get("output", "") else case["scoreRatio"]
