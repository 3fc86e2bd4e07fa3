"""`outsize serve`: loads a model behind the HTTP server, and runs it until SIGTERM drains it."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from outsize.cli.figures import describe_peaks
from outsize.cli.start import confirmed_plan, open_for_generation
from outsize.cli.terminal import Terminal
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.serve.app import App
from outsize.serve.server import Server
from outsize.utils.reporter import Advance


class _ServerTerminal(Terminal):
    """A terminal that also tells the app how far loading has got, for `/health` to report."""

    def __init__(self, app: App) -> None:
        super().__init__()
        self._app = app

    @contextmanager
    def phase(self, label: str) -> Iterator[None]:
        """Show a task of unknown length."""
        self._app.phase = (label, None)
        with super().phase(label):
            yield

    @contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        """Show a task of known length, and yield a function that adds to the amount done."""
        self._app.phase = (label, 0.0)
        with super().progress(label, total, unit) as advance_bar:

            def advance(amount: float) -> None:
                _, earlier_share = self._app.phase
                share = (earlier_share or 0) + amount / max(1, total)
                self._app.phase = (label, min(1.0, share))
                advance_bar(amount)

            yield advance


def serve(
    model: str,
    options: Options,
    app: App,
    *,
    queue_size: int,
    think: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Load the model behind an app that is listening, and return when the server has drained."""
    server = Server(app, queue_size, think)
    listener = app.listener
    terminal = _ServerTerminal(app)
    if "*" in listener.origins and not listener.key:
        terminal.warn("Any page that you visit can use this model. Set --api-key.")
    if listener.is_open_to_all:
        terminal.warn(
            f"Anyone who can reach {listener.url} can use this model. "
            "Set --api-key or OUTSIZE_API_KEY."
        )
    served_plan: Plan | None = None

    def on_ready(plan: Plan) -> None:
        nonlocal served_plan
        served_plan = plan
        signal.signal(signal.SIGTERM, lambda *_: server.drain())
        _announce(terminal, listener.url, plan, as_json=as_json)

    with open_for_generation(model, options, terminal) as builder:
        make_plan = partial(confirmed_plan, builder, terminal=terminal, yes=yes)
        measured_peak = server.serve(builder, make_plan, on_ready)
    assert served_plan, "a server that returns has been ready"
    terminal.note(f"Stopped, {describe_peaks(served_plan.planned_peak, measured_peak)}")


def _announce(terminal: Terminal, url: str, plan: Plan, *, as_json: bool) -> None:
    """Say that the server is ready, and where."""
    terminal.console.print(f"Serving at {url}. OpenAI's clients take {url}/v1 as their base URL.")
    if as_json:
        summary = {
            "url": url,
            "context_tokens": plan.context_tokens,
            "batch": plan.batch,
            "planned_peak": asdict(plan.planned_peak),
        }
        print(json.dumps(summary), flush=True)
