"""Tasks in their real processes, called as an episode worker calls them."""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from megatron_easyppo import Turn, event_loop
from megatron_easyppo.sampling.requests import SamplingParams
from support import tiny
from support.sampling import Group, generate

CHATTER = f"{Path(__file__).with_name('toy_tasks.py')}:Chatter"
TEMPLATES = ["llama3_1", "qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_5_think"]


def released_tokenizer(public_data, name):
    """The tiny one, with a released model's template and the special tokens in that."""
    template = (public_data / f"models/chat_templates/{name}.jinja").read_text()
    tokenizer = tiny.make_tokenizer(template, adds_bos=name == "llama3_1")
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>", template))), special_tokens=True)
    return tokenizer


def assert_stops_at_special_token(engine):
    """With a stop string, each sample is the one without it, up to the first such token."""
    tag, groups = "<|endoftext|>", [Group([5, 6], list(range(192)))]
    token = tiny.make_tokenizer().convert_tokens_to_ids(tag)
    (free,), (stopped,) = (generate(engine, groups, SamplingParams(12, 2.0, stop=stop)) for stop in ((), (tag,)))
    expected = [s.tokens[: s.tokens.index(token) + 1] if token in s.tokens else s.tokens for s in free]
    assert [sample.tokens for sample in stopped] == expected != [sample.tokens for sample in free]


def scores(runner, *cases):
    """Of (problem, response) pairs, all at once."""
    calls = [runner.score(problem, [[Turn(text)]]) for problem, text in cases]
    return [score for (score,) in event_loop.run(event_loop.gather(*calls))]


def observations(runner, problem, texts):
    """The replies to first turns with these texts, all at once."""
    return event_loop.run(event_loop.gather(*(runner.observe(problem, [Turn(text)]) for text in texts)))


@contextmanager
def http_server(answer, headers=None):
    """`answer(route, body)` gives a status and what to send as JSON. Yields the server's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            length = int(self.headers.get("Content-Length", 0))
            status, reply = answer(self.path, json.loads(self.rfile.read(length)) if length else None)
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def manual_example(folder, name):
    """The file of that name that the manual shows."""
    manual = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    (folder / name).write_text(re.search(rf"```python\n(# {name},.*?)```", manual, re.DOTALL)[1])
    return folder / name
