"""What a server's clients may ask for, and the memory that this takes besides the model's."""

from dataclasses import dataclass, replace
from typing import Self

from outsize.inference.chat.grammar import COMPILE_BYTES
from outsize.inference.startup.budget import budget_of
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.planning import affordable_kv_tokens
from outsize.inference.startup.workload import Workload
from outsize.utils.units import GiB, KiB, MiB

MAX_N = 32
MAX_PROMPTS = 128
MAX_CHOICES = 256
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_LOGPROBS = 20
MAX_BIASES = 1024
PARSED_BYTES_PER_BYTE = 26  # of a body that is all empty lists
_SPARE_CONNECTIONS = 112  # besides those with a request: idle ones, health checks and the page
_CONNECTION_BYTES = 48 * KiB
_CODE_BYTES = 8 * MiB  # of the HTTP stack, first used by a request
_CONTEXTS = range(2048, 32768)
_BATCHES = range(16, 64)
_MIN_USUAL_TOKENS = 128
_MAX_UNASKED_TOKENS = 16384  # RAM is other programs' too, and a server keeps what it takes


@dataclass(frozen=True)
class ServerLimits:
    context_tokens: int
    batch: int
    queue: int
    answers_bytes: int
    """For the tokens, text, logprobs and grammars of all requests that have been admitted."""

    @classmethod
    def of(cls, context_tokens: int, batch: int, queue: int, ram_bytes: int) -> Self:
        return cls(
            context_tokens,
            batch,
            queue,
            min(max(ram_bytes // 32, 16 * MiB, context_tokens * KiB), GiB),
        )

    @property
    def body_bytes(self) -> int:
        return max(512 * KiB, 16 * self.context_tokens)

    @property
    def questions_bytes(self) -> int:
        """For the bodies and prompts of all open requests."""
        return max(self.answers_bytes // 2, (PARSED_BYTES_PER_BYTE + 3) * self.body_bytes)

    @property
    def open_requests(self) -> int:
        return self.batch + self.queue

    @property
    def connections(self) -> int:
        return self.open_requests + _SPARE_CONNECTIONS

    @property
    def held_bytes(self) -> int:
        """One body at a time is parsed, and one grammar compiled."""
        reading_bytes = PARSED_BYTES_PER_BYTE * self.body_bytes + COMPILE_BYTES
        fixed_bytes = _CODE_BYTES + self.connections * _CONNECTION_BYTES
        return fixed_bytes + reading_bytes + self.questions_bytes + self.answers_bytes


def served_workload(builder: EngineBuilder, queue: int) -> tuple[Workload, ServerLimits]:
    """The context and the batch grow with the KV cache that the budget affords."""

    def sized(kv_tokens: int) -> tuple[Workload, ServerLimits]:
        context = builder.setup.options.context or min(
            max(kv_tokens, _CONTEXTS.start), _CONTEXTS.stop
        )
        context = min(context, builder.setup.context_limit)
        batch = min(max(kv_tokens // (2 * _MIN_USUAL_TOKENS), _BATCHES.start), _BATCHES.stop)
        half = max(1, min(max(kv_tokens // batch, _MIN_USUAL_TOKENS), context) // 2)
        limits = ServerLimits.of(context, batch, queue, budget_of(builder.setup).ram)
        usual = replace(
            Workload.any_prompt(context, scores=True),
            typical_prompt=half,
            typical_answer=half,
            rows=batch,
        )
        return replace(usual, held_bytes=limits.held_bytes, is_served=True), limits

    kv_tokens = affordable_kv_tokens(builder.plan(sized(0)[0]))
    is_granted = builder.setup.environment.gpu or builder.setup.options.ram is not None
    return sized(kv_tokens if is_granted else min(kv_tokens, _MAX_UNASKED_TOKENS))
