"""The page itself. It has no script, and everything that a run supplies is escaped."""

import re
import time
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import matplotlib as mpl

from megatron_easyppo.commands.report import plots
from megatron_easyppo.commands.report.runs import Experiment, Run, differences, experiments, read_runs
from megatron_easyppo.commands.report.verdict import judge
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.probes import dominating

_FINAL_STEPS = 10
# What a browser would drop, act on or fail to decode: controls, text direction marks and half characters.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def report(paths: list[Path], output: Path | None) -> None:
    runs = read_runs(paths)
    output = output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):  # or a slip could overwrite a run's own file
        raise UserError(f"--output {output} must end in .html")
    page = render(runs)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; choose another --output") from None
    for run in runs:
        verdict = judge(run)
        print(f"{run.name}: {verdict.headline}", *verdict.details if len(runs) == 1 else (), sep="\n  ")
    print(f"wrote {output}")


def render(runs: list[Run]) -> str:
    compared = experiments(runs)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    with mpl.rc_context(plots.STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
        page = templates.get_template("page.html").render(
            made=time.strftime("%Y-%m-%d %H:%M"),
            runs=runs,
            experiments=compared,
            judge=judge,
            colour=plots.colour,
            curves=list(plots.curves(compared)),
            phases=plots.phases(compared),
            finals=_finals(compared),
            differences=differences(compared),
            probes=[found for experiment in compared if (found := _probe(experiment))],
        )
    return _INVISIBLE.sub(lambda found: found[0].encode("unicode_escape").decode(), page)


def _finals(compared: list[Experiment]) -> dict[str, list[str]]:
    """By figure, each experiment's mean over its seeds, and their range."""

    def cell(experiment: Experiment, metric: str) -> str:
        count = 1 if metric.startswith("eval/") else _FINAL_STEPS
        ends = [fmean(own) for run in experiment.runs if (own := list(run.series(metric).values())[-count:])]
        spread = f" ({min(ends):.3g} to {max(ends):.3g})" if len(ends) > 1 else ""
        return f"{fmean(ends):.3g}{spread}" if ends else ""

    panels = plots.panels([run for experiment in compared for run in experiment.runs])
    return {panel.title: [cell(experiment, panel.metric) for experiment in compared] for panel in panels}


def _probe(experiment: Experiment) -> dict[str, Any] | None:
    batches = [(run, step, prompts) for run in experiment.runs for step, prompts in run.probes().items()]
    if not batches:
        return None
    largest = [
        {"run": run.name, "step": step, "prompt": prompt, "share": share, "weighted": weighted}
        for weighted in (False, True)
        for run, step, prompts in batches
        for prompt, share in dominating(prompts, weighted)
    ]
    largest.sort(key=lambda entry: -entry["share"])  # type: ignore[operator]
    return {
        "experiment": experiment,
        "batches": len(batches),
        "picture": plots.probe([prompt for _, _, prompts in batches for prompt in prompts]),
        "largest": [[entry for entry in largest if entry["weighted"] == weighted][:5] for weighted in (False, True)],
    }
