"""metrics.jsonl, kept in step with the checkpoints."""

import json
import os

from megatron_easyppo.config import Config
from megatron_easyppo.errors import writing
from megatron_easyppo.runs.best import COMPARABLE_SINCE, comparable_since
from megatron_easyppo.runs.dashboards import Dashboards
from megatron_easyppo.runs.folder import RunFolder


class MetricsLog:
    def __init__(self, run: RunFolder, config: Config, resumed_step: int, scoring_has_changed: bool) -> None:
        """Open the log, and drop the rows after `resumed_step`, which will run again. A new run drops step 0 too."""
        first_new_step = resumed_step + 1 if resumed_step else 0
        self._run, self.rows = run, [row for row in run.read_metrics() if row["step"] < first_new_step]
        since = first_new_step if scoring_has_changed else comparable_since(self.rows[-1] if self.rows else {})
        self._in_every_row = {COMPARABLE_SINCE: since} if since else {}
        self._dashboards = Dashboards(run, config, first_new_step)
        if run.metrics.exists():
            self._rewrite()

    def has_evaluation(self, step: int) -> bool:
        return any(name.startswith("eval/") for name in self._row_so_far(step))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Write a step's metrics. They reach the disk before the step's checkpoint, so no checkpoint lacks its row.

        Further metrics for the last step are merged into its row.
        """
        earlier = self._row_so_far(step)
        row = {"step": step} | dict(sorted((earlier | metrics | self._in_every_row).items()))
        with writing(f"the metrics in {self._run.path}"):
            if earlier:
                self.rows[-1] = row
                self._rewrite()
            else:
                self.rows.append(row)
                self._append(row)
            self._dashboards.write(step, metrics)

    def close(self) -> None:
        self._dashboards.close()

    def _row_so_far(self, step: int) -> dict[str, float]:
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {}

    def _append(self, row: dict[str, float]) -> None:
        with self._run.metrics.open("a") as file:
            print(json.dumps(row), file=file, flush=True)
            os.fsync(file.fileno())

    def _rewrite(self) -> None:
        self._run.rewrite(self._run.metrics, "".join(json.dumps(row) + "\n" for row in self.rows).encode())
