"""Reports how the server is doing, as JSON for the page and as metrics for Prometheus."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from outsize.backend.device import host
from outsize.inference.request import Request
from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import Plan
from outsize.serve.parsed_request import Json
from outsize.serve.request_handler import RequestHandler


class Metrics:
    """Reads the server's figures when they are asked for. It is a `prometheus_client` collector."""

    def __init__(self, handler: RequestHandler, plan: Plan, status_counts: Counter[int]) -> None:
        self._handler = handler
        self._engine_loop = handler.engine_loop
        self._plan = plan
        self._status_counts = status_counts

    def status(self, request_id: str | None = None) -> Json:
        """Return the body of `/status`, with the progress of one request if that is running."""
        served = self._handler.served
        engine_loop = self._engine_loop
        capacity_tokens = self._kv_capacity_tokens()
        running = engine_loop.running()
        num_waiting = self._handler.num_open_requests - len(set(running.values()))
        kv_tokens = sum(choice.num_computed for choice in running)
        asked_for = (choice for choice, owner in running.items() if owner.request_id == request_id)
        return {
            "model": served.name,
            "has_chat_template": served.tokenizer.has_chat_template,
            "context_tokens": self._plan.context_tokens,
            "tiers": self._tiers(),
            "kv": {"used": min(kv_tokens, capacity_tokens), "total": capacity_tokens},
            "running": len(running),
            "batch": self._plan.batch,
            "waiting": max(0, num_waiting),
            "queue": served.limits.queue,
            "tokens_per_second": engine_loop.tokens_per_second,
            "bytes_read_per_second": engine_loop.bytes_read_per_second,
            "request": next(map(_prompt_progress, asked_for), None) if request_id else None,
        }

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of `/metrics`."""
        status = self.status()
        yield _memory_gauge("used", status["tiers"])
        yield _memory_gauge("budget", status["tiers"])
        yield GaugeMetricFamily(
            "outsize_answers_running", "Answers in the batch.", status["running"]
        )
        yield GaugeMetricFamily(
            "outsize_requests_waiting",
            "Open requests with no answer in the batch.",
            status["waiting"],
        )
        yield GaugeMetricFamily(
            "outsize_kv_used_tokens", "Cached tokens of running answers.", status["kv"]["used"]
        )
        yield GaugeMetricFamily(
            "outsize_kv_capacity_tokens", "Tokens that the KV cache holds.", status["kv"]["total"]
        )

        engine_loop = self._engine_loop
        yield CounterMetricFamily(
            "outsize_prompt_tokens", "Prompt tokens of admitted answers.", engine_loop.prompt_tokens
        )
        yield CounterMetricFamily("outsize_generated_tokens", "New tokens.", engine_loop.new_tokens)
        yield CounterMetricFamily("outsize_passes", "Forward steps.", engine_loop.num_steps)
        responses = CounterMetricFamily(
            "outsize_responses", "Responses to POST requests, by status.", labels=["code"]
        )
        for code, count in sorted(self._status_counts.items()):
            responses.add_metric([str(code)], count)
        yield responses

    def _tiers(self) -> list[Json]:
        """Return the use and the budget of each GPU, of RAM and of the disk.

        With one rank, RAM is as it stands. The rest are peaks, which differ little from that,
        since memory is allocated once.
        """
        peak = self._engine_loop.measured_peak
        budget = self._plan.budget
        tiers = [
            _tier(f"VRAM {number}", used_bytes, budget.vram[number])
            for number, used_bytes in enumerate(peak.vram)
        ]
        ram_bytes = host.resident_bytes() if self._plan.ranks == 1 else peak.ram
        tiers.append(_tier("RAM", ram_bytes, budget.ram))
        tiers.append(_tier("Disk", peak.disk, budget.disk))
        return tiers

    def _kv_capacity_tokens(self) -> int:
        """Return what the smallest pool holds, of those that keep every token."""
        plan = self._plan
        pools = plan.layout.kv.pools.values()
        capacities = [pool.num_pages * PAGE_TOKENS for pool in pools if not pool.drops]
        return min(capacities, default=plan.batch * plan.context_tokens)


def _prompt_progress(choice: Request) -> Json:
    read_tokens = min(choice.num_computed, choice.prompt_tokens)
    return {"prompt_tokens": choice.prompt_tokens, "read_tokens": read_tokens}


def _tier(name: str, used_bytes: int, budget_bytes: int) -> Json:
    return {"name": name, "used_bytes": used_bytes, "budget_bytes": budget_bytes}


def _memory_gauge(figure: str, tiers: list[Json]) -> Metric:
    """Return the gauge of each tier's `figure`, which is "used" or "budget"."""
    name = f"outsize_memory_{figure}_bytes"
    gauge = GaugeMetricFamily(name, f"Memory {figure}.", labels=["tier"])
    for tier in tiers:
        label = tier["name"].lower().replace(" ", "")
        gauge.add_metric([label], tier[f"{figure}_bytes"])
    return gauge
