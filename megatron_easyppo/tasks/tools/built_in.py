"""The tools that `task.tools` names by a word. Their docstrings are what the model is told."""

from functools import cached_property

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.tasks.code.python import Python
from megatron_easyppo.tasks.retrievers import Index, RetrievalServer, listing, open_retriever


class BuiltInTools:
    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self.sandbox = Python(config)

    @cached_property
    def retriever(self) -> Index | RetrievalServer:
        return open_retriever(self._config)

    def python(self, code: str) -> str:
        """Run a Python program and return what it prints. Each program starts afresh."""
        return self.sandbox.output_of(code).strip()

    def search(self, query: str) -> str:
        """Look up passages that match a query."""
        if not query.strip():
            raise ValueError("the query is empty")
        return self.search_all([query.strip()])[0]

    def search_all(self, queries: list[str]) -> list[str]:
        return [listing(found) or "No passage matches." for found in self.retriever.search(queries, self._config.top_k)]
