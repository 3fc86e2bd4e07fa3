"""How the server is doing, for the page and for Prometheus."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from outsize.backend.device import host
from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import Plan
from outsize.serve.parsed_request import Json
from outsize.serve.request_handler import RequestHandler


class Metrics:
    """It is a collector for `prometheus_client`."""

    def __init__(self, handler: RequestHandler, plan: Plan, responses: Counter[int]) -> None:
        self._handler, self._plan, self._responses = handler, plan, responses

    def _tiers(self) -> list[Json]:
        """RAM is as it is now on one rank. The rest are peaks, which differ little, since memory is allocated once."""
        peak, budget = self._handler.service.peak, self._plan.budget
        tiers = [
            (f"VRAM {number}", *sizes)
            for number, sizes in enumerate(zip(peak.vram, budget.vram, strict=True))
        ]
        tiers.append(
            ("RAM", host.resident_bytes() if self._plan.ranks == 1 else peak.ram, budget.ram)
        )
        tiers.append(("Disk", peak.disk, budget.disk))
        return [
            {"name": name, "used_bytes": used, "budget_bytes": most} for name, used, most in tiers
        ]

    def status(self) -> Json:
        served, service, plan = self._handler.served, self._handler.service, self._plan
        pools = [
            pool.num_pages * PAGE_TOKENS for pool in plan.layout.kv.pools.values() if not pool.drops
        ]
        kv_tokens = min(pools, default=plan.batch * plan.context_tokens)
        return {
            "model": served.name,
            "has_chat_template": served.tokenizer.has_chat_template,
            "context_tokens": plan.context_tokens,
            "tiers": self._tiers(),
            "kv": {"used": min(service.kv_tokens, kv_tokens), "total": kv_tokens},
            "running": service.running,
            "batch": plan.batch,
            "waiting": max(0, self._handler.open_requests - service.running_requests),
            "queue": served.limits.queue,
            "tokens_per_second": service.tokens_per_second,
        }

    def collect(self) -> Iterator[Metric]:
        status, service = self.status(), self._handler.service
        for side in ("used", "budget"):
            memory = GaugeMetricFamily(
                f"outsize_memory_{side}_bytes", f"Memory {side}.", labels=["tier"]
            )
            for tier in status["tiers"]:
                memory.add_metric([tier["name"].lower().replace(" ", "")], tier[f"{side}_bytes"])
            yield memory
        gauges = {
            "answers_running": ("Answers in the batch.", status["running"]),
            "requests_waiting": ("Open requests with no answer in the batch.", status["waiting"]),
            "kv_used_tokens": ("Held by running answers.", status["kv"]["used"]),
            "kv_capacity_tokens": ("That the KV cache holds.", status["kv"]["total"]),
        }
        counters = {
            "prompt_tokens": ("Of admitted answers.", service.prompt_tokens),
            "generated_tokens": ("New tokens.", service.new_tokens),
            "passes": ("Over the weights.", service.passes),
        }
        yield from (GaugeMetricFamily(f"outsize_{name}", *rest) for name, rest in gauges.items())
        yield from (
            CounterMetricFamily(f"outsize_{name}", *rest) for name, rest in counters.items()
        )
        responses = CounterMetricFamily(
            "outsize_responses", "To POST requests, by status.", labels=["code"]
        )
        for code, count in sorted(self._responses.items()):
            responses.add_metric([str(code)], count)
        yield responses
