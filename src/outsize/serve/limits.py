"""What a server's clients may ask for, and the memory that this takes besides the model's."""

from dataclasses import dataclass, replace
from typing import Self

from outsize.inference.chat.grammar import COMPILE_BYTES
from outsize.inference.startup.budget import budget_of
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.planning import affordable_kv_tokens
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.utils.markdown_limits import MARKDOWN_BYTES
from outsize.utils.units import GiB, KiB, MiB

# The limits on one request.
MAX_N = 32
MAX_PROMPTS = 128
MAX_CHOICES = 256
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_LOGPROBS = 20
MAX_BIASES = 1024

PARSED_BYTES_PER_BYTE = 26  # of JSON at its worst, which is a body that is all empty lists
PROMPT_TOKEN_BYTES = 40  # for an int and its slot in a list

_MIN_BODY_BYTES = 512 * KiB
_BODY_BYTES_PER_CONTEXT_TOKEN = 16
_RESPONSE_POOL_RAM_DIVISOR = 32
_MIN_RESPONSE_POOL_BYTES = 16 * MiB
_MAX_RESPONSE_POOL_BYTES = GiB
_RESPONSE_BYTES_PER_CONTEXT_TOKEN = KiB
_SPARE_CONNECTIONS = 112  # besides those with a request: idle ones, health checks and the page
_CONNECTION_BYTES = 48 * KiB
_HTTP_CODE_BYTES = 8 * MiB  # of the HTTP stack, which only the first request brings in

# Without --context, the context and the batch grow with the budget between these bounds.
_MIN_CONTEXT_TOKENS = 2048
_MAX_CONTEXT_TOKENS = 32768
_MIN_BATCH = 16
_MAX_BATCH = 64
_MIN_TYPICAL_TOKENS = 128  # of a prompt with its answer
# On a CPU with no --ram, the RAM is other programs' too, and a server keeps what it takes.
_MAX_DEFAULT_KV_TOKENS = 16384


@dataclass(frozen=True)
class ServerLimits:
    """The limits that depend on the budget."""

    context_tokens: int
    batch: int
    """How many choices run at once."""
    queue: int
    """How many more requests may wait."""
    response_pool_bytes: int
    """RAM for the tokens, text, logprobs and grammars of all requests that have been admitted."""

    @classmethod
    def for_budget(cls, *, context_tokens: int, batch: int, queue: int, ram_bytes: int) -> Self:
        """Return the limits of a server that has `ram_bytes` in all."""
        pool_bytes = max(
            ram_bytes // _RESPONSE_POOL_RAM_DIVISOR,
            context_tokens * _RESPONSE_BYTES_PER_CONTEXT_TOKEN,
        )
        pool_bytes = _clamp(pool_bytes, _MIN_RESPONSE_POOL_BYTES, _MAX_RESPONSE_POOL_BYTES)
        return cls(context_tokens, batch, queue, response_pool_bytes=pool_bytes)

    @property
    def max_body_bytes(self) -> int:
        """Return the size of the largest body that is accepted."""
        return max(_MIN_BODY_BYTES, _BODY_BYTES_PER_CONTEXT_TOKEN * self.context_tokens)

    @property
    def request_pool_bytes(self) -> int:
        """Return the RAM for the bodies and prompts of all open requests."""
        largest_request_bytes = (PARSED_BYTES_PER_BYTE + 3) * self.max_body_bytes
        return max(self.response_pool_bytes // 2, largest_request_bytes)

    @property
    def max_open_requests(self) -> int:
        """Return how many requests may be running or waiting."""
        return self.batch + self.queue

    @property
    def max_connections(self) -> int:
        """Return how many connections may be open."""
        return self.max_open_requests + _SPARE_CONNECTIONS

    @property
    def held_bytes(self) -> int:
        """Return all the RAM that the plan has to set aside for HTTP."""
        # One body at a time is parsed, and one grammar at a time is compiled.
        parsing_bytes = PARSED_BYTES_PER_BYTE * self.max_body_bytes + COMPILE_BYTES
        http_bytes = _HTTP_CODE_BYTES + MARKDOWN_BYTES + self.max_connections * _CONNECTION_BYTES
        return http_bytes + parsing_bytes + self.request_pool_bytes + self.response_pool_bytes


def served_workload(builder: EngineBuilder, queue: int) -> tuple[Workload, ServerLimits]:
    """Choose a server's context and batch from the KV cache that its budget affords."""
    setup = builder.setup
    smallest_workload, _ = _sized_for(setup, queue, kv_tokens=0)
    kv_tokens = affordable_kv_tokens(builder.plan(smallest_workload))
    if not setup.environment.gpu and setup.options.ram is None:
        kv_tokens = min(kv_tokens, _MAX_DEFAULT_KV_TOKENS)
    return _sized_for(setup, queue, kv_tokens)


def _sized_for(setup: Setup, queue: int, kv_tokens: int) -> tuple[Workload, ServerLimits]:
    """Return the workload and the limits that suit a KV cache of `kv_tokens`."""
    default_context_tokens = _clamp(kv_tokens, _MIN_CONTEXT_TOKENS, _MAX_CONTEXT_TOKENS)
    context_tokens = min(setup.options.context or default_context_tokens, setup.context_limit)
    batch = _clamp(kv_tokens // (2 * _MIN_TYPICAL_TOKENS), _MIN_BATCH, _MAX_BATCH)
    limits = ServerLimits.for_budget(
        context_tokens=context_tokens, batch=batch, queue=queue, ram_bytes=budget_of(setup).ram
    )
    typical_tokens = _clamp(kv_tokens // batch, _MIN_TYPICAL_TOKENS, context_tokens)
    half_tokens = max(1, typical_tokens // 2)
    workload = replace(
        Workload.any_prompt(context_tokens, scores=True),
        typical_prompt=half_tokens,
        typical_answer=half_tokens,
        rows=batch,
        held_bytes=limits.held_bytes,
        is_served=True,
    )
    return workload, limits


def _clamp(value: int, low: int, high: int) -> int:
    """Bring `value` between the bounds. If they cross, `high` wins."""
    return min(max(value, low), high)
