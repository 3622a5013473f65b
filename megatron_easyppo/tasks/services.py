"""What tasks share outside their processes: servers, and a cache on disk."""

import base64
import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp

from megatron_easyppo import event_loop
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.failures import is_transient_status


def with_route(url: str, route: str) -> str:
    """Append a route to the URL's path. The query string, which may hold an API key, is kept."""
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/") + route).geturl()


async def fetch_json(url: str, body: Any = None, *, timeout: float) -> Any:
    """Send a GET, or a POST if there is a body. An outage or a rate limit raises ConnectionError, which is retried.

    It uses no proxy. Clusters often set one for the internet, which cannot reach their own nodes.
    """
    parts, headers = urlsplit(url), {}
    credentials, _, host = parts.netloc.rpartition("@")
    if credentials:  # they move from the URL to a header, because errors quote the URL
        pair = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    url = parts._replace(netloc=host).geturl()
    method, limit = "GET" if body is None else "POST", aiohttp.ClientTimeout(timeout)
    try:
        async with aiohttp.request(method, url, json=body, headers=headers, timeout=limit) as response:
            reply = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ConnectionError(f"{url} did not answer: {str(error) or 'timed out'}") from None
    if not response.ok:
        kind = ConnectionError if is_transient_status(response.status) else UserError
        raise kind(f"{url} answered {response.status}: {reply[:300].decode(errors='replace')}")
    try:
        return json.loads(reply)
    except ValueError:
        raise UserError(f"{url} did not answer with JSON, but {reply[:100]!r}") from None


def request_json(url: str, body: Any = None, *, timeout: float) -> Any:
    """`fetch_json`, for code that is not asynchronous."""
    return event_loop.run(fetch_json(url, body, timeout=timeout))


@contextmanager
def server_lock(url: str) -> Iterator[None]:
    """Wait until no other thread or process of this user on this node holds the lock of the server at `url`.

    It is a lock on a file because the kernel releases that when its holder is killed, as a worker may be.
    """
    server = hashlib.sha256(urlsplit(url).netloc.encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir()) / f"megatron-easyppo-{os.getuid()}-{server}.lock"
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            raise UserError(f"cannot lock {path}: {error.strerror}; set TMPDIR to a folder on a local disk") from None
        yield


def cache_folder(kind: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatron-easyppo" / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {folder}: {error.strerror}; set XDG_CACHE_HOME to another place") from None
    return folder
