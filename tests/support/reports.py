"""Run folders with made-up metrics, and a browser with no network that shows their report."""

from contextlib import contextmanager

from megatron_easyppo.config import dump_config
from support.ranks import config_from
from support.tiny import write_jsonl

LAPTOP, PHONE = 1300, 390


def made_up_run(folder, rows, **settings):
    """A finished one, unless the settings give another run.steps."""
    write_jsonl(folder / "metrics.jsonl", rows)
    settings = {"run.dir": folder, "run.steps": rows[-1]["step"] if rows else 120} | settings
    (folder / "config.yaml").write_text(dump_config(config_from(settings)))
    return folder


@contextmanager
def opened(browser, path, width=LAPTOP):
    page, requests, errors = browser.new_page(offline=True, viewport={"width": width, "height": 900}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(path.as_uri())
    yield page
    assert all(page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 0)"))
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()] and not errors
    page.close()


def table(page, name):
    rows = page.locator(f"#{name} tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.innerText))")
    return {name: cells for name, *cells in rows}


def shown_numbers(episode):
    """Each token's value and advantage, from the text that appears on hover."""
    titles = episode.locator("pre i").evaluate_all("tokens => tokens.map(token => token.title)")
    return [[float(part.split()[1]) for part in title.split(", ")] for title in titles]
