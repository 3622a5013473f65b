"""The report's HTML page. It has no script, and every text from a run is escaped."""

import re
import time
import warnings
from pathlib import Path

import jinja2
import matplotlib as mpl

from megatron_easyppo.commands.report import critic, curves, figures
from megatron_easyppo.commands.report.experiments import FINAL_STEPS, differences, experiments
from megatron_easyppo.commands.report.noise import gradient_noise
from megatron_easyppo.commands.report.runs import Run, find_runs
from megatron_easyppo.commands.report.verdict import Verdict, judge, judge_unreadable_run
from megatron_easyppo.errors import UserError
from megatron_easyppo.progress import printable

# What a browser would drop, act on or fail to decode: controls, text direction marks and half characters.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def report(paths: list[Path], output: Path | None) -> None:
    folders = find_runs(paths)
    output = output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):  # or a slip could overwrite a run's own file
        raise UserError(f"--output {output} must end in .html")
    runs, verdicts = [], {}
    for name, folder in folders.items():
        try:
            verdicts[name] = judge(run := Run.read(name, folder))
            runs.append(run)
        except (UserError, OSError) as error:
            if len(folders) == 1 and folder.config.exists():
                raise UserError(str(error)) from None
            verdicts[name] = judge_unreadable_run(folder, error)
    page = render(runs, verdicts)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; choose another --output") from None
    for name, verdict in verdicts.items():
        lines = [f"{name}: {verdict.headline}"]
        if len(verdicts) == 1:
            lines += verdict.details + [f"To go back, add your changes to: {verdict.way_back}"] * bool(verdict.way_back)
        print(printable("\n  ".join(lines)))
    print(f"wrote {output}")


def render(runs: list[Run], verdicts: dict[str, Verdict]) -> str:
    compared = experiments(runs)
    finals = {panel.title: [own.final_figure(panel.metric) for own in compared] for panel in curves.panels(compared)}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    with mpl.rc_context(figures.STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
        page = templates.get_template("page.html").render(
            made=time.strftime("%Y-%m-%d %H:%M"),
            runs=runs,
            verdicts=verdicts,
            experiments=compared,
            colour=figures.colour,
            curves=list(curves.curves(compared)),
            steps_per_point=curves.steps_per_point(compared),
            phases=curves.phase_seconds(compared),
            phase_colour=curves.phase_colour,
            final_steps=FINAL_STEPS,
            finals=finals and {"Up to step": [own.common_step for own in compared]} | finals,
            differences=differences(compared),
            outcome_errors=list(critic.outcome_errors(compared)),
            inspections=critic.inspections(runs),
            shades=critic.SHADES,
            probes=list(filter(None, map(gradient_noise, compared))),
            samples={run.name: run.samples() for run in runs},
        )
    return _INVISIBLE.sub(lambda found: found[0].encode("unicode_escape").decode(), page)
