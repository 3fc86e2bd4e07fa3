"""All that is known of the job that died."""

import re
from dataclasses import dataclass
from functools import cached_property

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import Machine
from outsize.tools.explain.excerpt import Excerpt
from outsize.tools.explain.figures import (
    FailedAllocation,
    GpuSnapshot,
    find_size,
    read_card,
    read_request,
    to_bytes,
)
from outsize.tools.explain.frames import CrashSite, SiteKind, find_place
from outsize.tools.explain.lines import phrase
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.names import find_engine, find_named_machine, find_named_model
from outsize.tools.explain.settings import LoggedSettings
from outsize.utils.units import GiB

SERVERS = ("vLLM", "SGLang", "TGI", "metaseq")
_TRAINING = (
    r"trainer|train_?(ing)?_?(step|loop|batch)|train\w{0,20}\.py|backward(?!s?-? compat)|optimizer|pretrain(?!ed)"
    r"|fine_?tun(?!ed)|'loss'|fsdp"
)
_ON = (
    r"""(?!\w{0,24}["']?[=:]["']?(false|none|null|0\b|0[,)}]|\[\]|["']))"""  # the option is not off
)
_RAM = re.compile(
    r"(?i)\bMem: +(\d{1,12}(?:\.\d+)?)([GT])|\b(\d{1,5}) ?([GT])i?B? (?:of )?(?:host |system |cpu )?RAM\b"
)


@dataclass(frozen=True)
class FailedJob:
    excerpt: Excerpt
    settings: LoggedSettings
    engine: str | None
    model_name: str | None
    model: Dimensions | None
    machine: Machine | None
    place: CrashSite | None

    @classmethod
    def read(
        cls, excerpt: Excerpt, name: str | None, model: Dimensions | None, machine: Machine | None
    ) -> "FailedJob":
        """What the user gives is taken over what the log says."""
        settings = LoggedSettings(excerpt)
        if name is None:
            name, known = find_named_model(settings.words("model"), excerpt.text)
            model = known.dimensions() if known else None
        machine = machine or find_named_machine(excerpt.text)
        return cls(
            excerpt,
            settings,
            find_engine(excerpt.squeezed),
            name,
            model,
            machine,
            find_place(excerpt),
        )

    def mentions(self, pattern: str) -> bool:
        return bool(phrase(pattern).search(self.excerpt.squeezed))

    @property
    def kind(self) -> MessageKind | None:
        return self.excerpt.message.kind if self.excerpt.message else None

    @property
    def message(self) -> str:
        return self.excerpt.message.text if self.excerpt.message else ""

    @property
    def site(self) -> SiteKind | None:
        return self.place.site if self.place else None

    @cached_property
    def request(self) -> FailedAllocation | None:
        return (
            read_request(self.message)
            if self.kind in (MessageKind.GPU_ALLOCATOR, MessageKind.CPU_ALLOCATOR, MessageKind.GGML)
            else None
        )

    @cached_property
    def card(self) -> GpuSnapshot | None:
        return read_card(self.message) if self.kind is MessageKind.GPU_ALLOCATOR else None

    @property
    def vram_bytes(self) -> int | None:
        """Of one GPU."""
        if self.card:
            return self.card.total_bytes
        stated = find_size(self.excerpt.squeezed, r"total_gpu_memory [(=] {}")
        return stated or (
            self.machine.cards[0].total_bytes if self.machine and self.machine.cards else None
        )

    @property
    def asks_for_much(self) -> bool:
        """Whether the failed tensor matters by itself."""
        return bool(self.request and self.request.num_bytes >= (self.vram_bytes or 40 * GiB) / 50)

    @cached_property
    def ram_bytes(self) -> int | None:
        if match := _RAM.search(self.excerpt.text):
            return to_bytes(match[1] or match[3], (match[2] or match[4]).lower())
        if stated := find_size(self.excerpt.squeezed, r"was [\d.]+gb / {}"):  # Ray's
            return stated
        return (
            self.machine.hardware.cpu.total_bytes
            if self.machine and not self.machine.ram_is_assumed
            else None
        )

    @cached_property
    def local_ranks(self) -> int:
        """The least that the log allows."""
        seen = [
            int(rank) + 1
            for rank in phrase(r"local_rank\W{1,2}(\d{1,2})").findall(self.excerpt.squeezed)
        ]
        if stated := self.settings.count("local_ranks") or self.settings.count("split") or 0:
            return max([stated, *seen])
        if self.machine and (max(seen, default=0) > 1 or self.settings.count("world")):
            seen.append(min(len(self.machine.cards), self.settings.count("world") or 8, 8))
        return max([1, min(8, self.settings.count("world") or 1), *seen])

    @property
    def hosts(self) -> int:
        implied = (self.settings.count("world") or 1) // self.local_ranks
        return self.settings.count("hosts") or max(
            1, implied, self.machine.hosts if self.machine else 1
        )

    @cached_property
    def split(self) -> int:
        """How many GPUs share the weights. Where the log does not say, as many as could."""
        if stated := self.settings.count("split"):
            return stated * (self.settings.count("stages") or 1)
        if self.engine in ("vLLM", "SGLang", "FlexGen"):
            return self.settings.count("stages") or 1
        return max(self.local_ranks * self.hosts, self.machine.gpus if self.machine else 1)

    @cached_property
    def trains(self) -> bool:
        if self.engine in (*SERVERS, "FlexGen", "llama.cpp"):
            return self.site in (SiteKind.BACKWARD, SiteKind.OPTIMIZER)
        return self.engine == "ColossalAI" or self.mentions(_TRAINING)

    @cached_property
    def has_adapter(self) -> bool:
        return self.mentions(rf"peft{_ON}|(?<!exp)lora(?!x){_ON}|adapter(_v2)?\.py")

    @cached_property
    def offloads(self) -> bool:
        return self.engine == "FlexGen" or self.mentions(f"offload{_ON}|gemini")

    @cached_property
    def is_quantized(self) -> bool:
        """In a way that the model's dimensions do not count."""
        stated = self.settings.words("quantization") or self.mentions(
            rf"load_in_[48]bit{_ON}|bitsandbytes/|gguf|qlora"
        )
        return bool(stated) and not (self.model and self.model.quantization)

    @cached_property
    def value_bytes(self) -> int:
        return (
            4
            if re.search(r"float32|fp32|32-true", " ".join(self.settings.words("dtype")[:1]))
            else 2
        )

    @property
    def weights_bytes(self) -> int | None:
        """On all GPUs together, if they are known to be there."""
        if self.model and not self.offloads and not self.is_quantized:
            return self.model.weights_bytes(self.value_bytes)
        return None
