"""What tasks share outside their processes: servers, and a cache on disk."""

import base64
import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import OpenerDirector, ProxyHandler, Request, build_opener

from megatron_easyppo.errors import UserError

_WORTH_A_RETRY = (408, 429)  # and every 5xx


@cache  # building one loads the system's certificates, which takes longer than a request
def _opener() -> OpenerDirector:
    """It uses no proxy. Clusters often set one for the internet, which cannot reach their own nodes."""
    return build_opener(ProxyHandler({}))


def with_route(url: str, route: str) -> str:
    """The route goes before the URL's query, which may hold a key."""
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/") + route).geturl()


def request_json(url: str, body: Any = None, *, timeout: float) -> Any:
    """A GET, or with a body a POST. An outage is a ConnectionError, which the workers retry."""
    content = None if body is None else json.dumps(body).encode()
    parts, headers = urlsplit(url), {"Content-Type": "application/json"}
    credentials, _, host = parts.netloc.rpartition("@")
    if credentials:  # urllib would take them for a part of the host's name
        pair = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    url = parts._replace(netloc=host).geturl()
    try:
        with _opener().open(Request(url, content, headers), timeout=timeout) as response:
            reply = response.read()
    except HTTPError as error:
        kind = ConnectionError if error.code >= 500 or error.code in _WORTH_A_RETRY else UserError
        raise kind(f"{url} answered {error.code}: {error.read(300).decode(errors='replace')}") from None
    except (OSError, HTTPException) as error:
        raise ConnectionError(f"{url} did not answer: {getattr(error, 'reason', error)}") from None
    try:
        return json.loads(reply)
    except ValueError:
        raise UserError(f"{url} did not answer with JSON, but {reply[:100]!r}") from None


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
