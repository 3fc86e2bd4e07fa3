"""`outsize serve`."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from outsize.cli.plan_view import describe_peaks
from outsize.cli.start import confirmed_plan, prepared
from outsize.cli.terminal import Terminal
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.serve.app import App
from outsize.serve.listener import Listener
from outsize.serve.server import Server
from outsize.utils.reporter import Advance


class _Announcer(Terminal):
    """Also tells `/health` the phase."""

    def __init__(self, app: App) -> None:
        super().__init__()
        self._app = app

    @contextmanager
    def phase(self, label: str) -> Iterator[None]:
        self._app.phase = label, None
        with super().phase(label):
            yield

    @contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        def advance(amount: float) -> None:
            self._app.phase = label, min(1.0, (self._app.phase[1] or 0) + amount / max(1, total))
            show(amount)

        self._app.phase = label, 0.0
        with super().progress(label, total, unit) as show:
            yield advance


def serve(
    model: str, options: Options, listener: Listener, queue: int, *, yes: bool, as_json: bool
) -> None:
    server = Server(listener, queue)
    terminal, plans = _Announcer(server.app), list[Plan]()
    if listener.is_open_to_all:
        terminal.warn(
            f"Anyone who can reach {listener.url} can use this model. Set --api-key or OUTSIZE_API_KEY."
        )

    def on_ready(plan: Plan) -> None:
        plans.append(plan)
        signal.signal(signal.SIGTERM, lambda *_: server.drain())
        terminal.console.print(
            f"Serving at {listener.url}. OpenAI's clients take {listener.url}/v1 as their base URL."
        )
        if as_json:
            summary = {
                "url": listener.url,
                "context_tokens": plan.context_tokens,
                "batch": plan.batch,
            }
            print(json.dumps(summary | {"planned_peak": asdict(plan.planned_peak)}), flush=True)

    with server.listening(), prepared(model, options, terminal) as builder:
        make_plan = partial(confirmed_plan, builder, terminal=terminal, yes=yes)
        measured = server.serve(builder, make_plan, on_ready)
    terminal.console.print(
        f"Stopped, {describe_peaks(plans[0].planned_peak, measured)}", style="bright_black"
    )
