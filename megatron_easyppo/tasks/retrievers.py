"""Retrieval from a local BM25 index or a server. A passage is its title in quotes, a line break, and its text."""

import hashlib
import json
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.files import find_files
from megatron_easyppo.data.formats import RowReader, where
from megatron_easyppo.data.lookup import has_column, value_of
from megatron_easyppo.data.values import is_empty
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.services import cache_folder, request_json, server_lock, with_route

_MAX_PASSAGE_MEGABYTES = 64
_SECONDS_PER_FURTHER_QUERY = 1
_TEXT_KEYS = ("contents", "text")
_NORMAL_FORM: Final = "NFC"  # so that a word matches whether its accents are stored with their letters or after them
# Thai, Japanese and Chinese have no spaces between words, so each of their characters counts as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORDS: dict[str, Any] = {
    "stopwords": "en",
    "token_pattern": rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+",
    "show_progress": False,
}


def open_retriever(config: TaskConfig) -> "Index | RetrievalServer":
    if not (config.corpus or config.retriever_url):
        raise UserError("set task.corpus to the files to search, or task.retriever_url to a retrieval server")
    return (
        RetrievalServer(config.retriever_url, config.timeout_seconds) if config.retriever_url else Index(config.corpus)
    )


def listing(passages: list[str]) -> str:
    """The passages as Search-R1 shows them, a line for each."""
    titled = (passage.partition("\n") for passage in passages)
    return "\n".join(f"Doc {rank}(Title: {title}) {text}" for rank, (title, _, text) in enumerate(titled, 1))


class RetrievalServer:
    def __init__(self, url: str, timeout: float) -> None:
        self._url = url if urlsplit(url).path.strip("/") else with_route(url, "/retrieve")
        self._timeout = timeout

    def describe(self) -> str:
        self.search(["test"], 1)
        return f"the retriever at {self._url} answers"

    def search(self, queries: list[str], count: int) -> list[list[str]]:
        """The best `count` passages for each query.

        Search-R1's server is not safe for simultaneous requests, so a lock is held. The wait for it is not timed.
        """
        distinct = list(dict.fromkeys(queries))
        body = {"queries": distinct, "topk": count, "return_scores": True}  # it fails unless it is asked for scores
        timeout = self._timeout + _SECONDS_PER_FURTHER_QUERY * (len(distinct) - 1)
        with server_lock(self._url):
            reply = request_json(self._url, body, timeout=timeout)
        try:
            hits = dict(zip(distinct, reply["result"], strict=True))
            return [[hit["document"]["contents"] for hit in hits[query]] for query in queries]
        except (LookupError, TypeError, ValueError):
            raise UserError(f"{self._url} did not answer as a Search-R1 retriever does, but {reply!r:.200}") from None


class Index:
    """A BM25 index. It is built once for each version of the corpus's files, and memory-mapped by every process."""

    def __init__(self, corpus: list[str]) -> None:
        import bm25s  # importing it takes a second

        files = [path for entry in corpus for path in find_files(entry)]
        state = [
            bm25s.__version__,
            _WORDS,
            _NORMAL_FORM,
            *((path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files),
        ]
        self._folder = (
            cache_folder("indexes") / hashlib.sha256(json.dumps(state, default=str).encode()).hexdigest()[:16]
        )
        if not self._folder.exists():
            _build(files, self._folder)
        self._index = bm25s.BM25.load(self._folder, load_corpus=True, mmap=True, show_progress=False)

    def describe(self) -> str:
        return f"{len(self._index.corpus):,} passages are indexed in {self._folder}"

    def search(self, queries: list[str], count: int) -> list[list[str]]:
        return [self._best_passages(query, count) for query in queries]

    def _best_passages(self, query: str, count: int) -> list[str]:
        import bm25s

        query = unicodedata.normalize(_NORMAL_FORM, query)
        if not (words := self._index.get_tokens_ids(bm25s.tokenize(query, return_ids=False, **_WORDS)[0])):
            return []
        scores = self._index.get_scores_from_ids(words)
        matching = scores.nonzero()[0]
        best = matching[(-scores[matching]).argsort(kind="stable")[:count]]
        return [self._index.corpus[int(position)]["text"] for position in best]


def _build(files: list[Path], folder: Path) -> None:
    import bm25s

    passages = [unicodedata.normalize(_NORMAL_FORM, passage) for path in files for passage in _read_passages(path)]
    if not passages:
        raise UserError(f"task.corpus has no passages: {', '.join(map(str, files))}")
    index = bm25s.BM25()
    index.index(bm25s.tokenize(passages, **_WORDS), show_progress=False)
    draft = Path(tempfile.mkdtemp(prefix="partial-", dir=folder.parent))
    try:
        index.save(draft, corpus=passages, show_progress=False)
        draft.rename(folder)
    except OSError:
        if not folder.exists():  # if it exists, another job built it first
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _read_passages(path: Path) -> Iterator[str]:
    for number, row in RowReader(path, _MAX_PASSAGE_MEGABYTES, _TEXT_KEYS, "text"):
        if not has_column(row, _TEXT_KEYS):
            raise UserError(
                f"{where(path, number)}: a passage needs contents or text as a column, but the row has {', '.join(row)}"
            )
        contents, title, text = (_as_text(value_of(row, key)) for key in ("contents", "title", "text"))
        is_titled = "\n" in contents and contents.lstrip('"').startswith(title)
        if contents or text:
            yield contents if is_titled else f'"{title}"\n{contents or text}'


def _as_text(value: Any) -> str:
    """A column's value as text. Some corpora, such as HotpotQA's, hold a passage as a list of its sentences."""
    if is_empty(value):
        return ""
    return " ".join(str(sentence).strip() for sentence in value) if isinstance(value, list) else str(value)
