"""Gathers all that is known about the job that died."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import Machine
from outsize.tools.explain.excerpt import Excerpt
from outsize.tools.explain.figures import (
    FailedAllocation,
    GpuSnapshot,
    find_size,
    read_failed_allocation,
    read_gpu_snapshot,
    to_bytes,
)
from outsize.tools.explain.frames import CrashSite, SiteKind, find_crash_site
from outsize.tools.explain.lines import any_of, phrase
from outsize.tools.explain.local_log import LocalLog, find_local_model_name
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.names import find_engine, find_named_machine, find_named_model
from outsize.tools.explain.settings import LoggedSettings
from outsize.utils.units import GiB

SERVERS = ("vLLM", "SGLang", "TGI", "metaseq")
GGML_ENGINES = ("llama.cpp", "Ollama", "LM Studio")
LOCAL_ENGINES = (*GGML_ENGINES, "MLX")
_INFERENCE_ENGINES = (*SERVERS, *GGML_ENGINES, "FlexGen")

# These use several GPUs only when a flag says so.
_ENGINES_ON_ONE_GPU_BY_DEFAULT = ("vLLM", "SGLang", "FlexGen")

_KINDS_WITH_A_SIZE = (
    MessageKind.GPU_ALLOCATOR,
    MessageKind.CPU_ALLOCATOR,
    MessageKind.GGML,
    MessageKind.METAL_BUFFER,
)

# What is assumed where the log does not say.
_TYPICAL_VRAM_BYTES = 40 * GiB
_MAX_LOCAL_RANKS = 8

_TRAINING_WORDS = any_of(
    r"trainer|train_?(ing)?_?(step|loop|batch)|train\w{0,20}\.py",
    r"backward(?!s?-? compat)|optimizer|'loss'|fsdp",
    r"pretrain(?!ed)|fine_?tun(?!ed)|mlx_lm[./]?lora",
)
# After the name of an option, this rejects a value that turns it off.
_NOT_OFF = r"""(?!\w{0,24}["']?[=:]["']?(false|none|null|0\b|0[,)}]|\[\]|["']))"""

# A host's RAM, as `free -h` prints it ("Mem: 62Gi") or as people write it ("64 GB of RAM").
_STATED_RAM = re.compile(
    r"(?i)\bMem: +(\d{1,12}(?:\.\d+)?)([GT])"
    r"|\b(\d{1,5}) ?([GT])i?B? (?:of )?(?:host |system |cpu )?RAM\b"
)


@dataclass(frozen=True)
class FailedJob:
    """A job that died, as far as its log and the user describe it. What is not known is None."""

    excerpt: Excerpt
    settings: LoggedSettings
    engine: str | None
    model_name: str | None
    model: Dimensions | None
    machine: Machine | None
    crash_site: CrashSite | None

    @classmethod
    def from_excerpt(
        cls,
        excerpt: Excerpt,
        model_name: str | None,
        model: Dimensions | None,
        machine: Machine | None,
    ) -> Self:
        """Describe the job. A model or a machine that the user gives overrides the log's."""
        settings = LoggedSettings(excerpt)
        engine = find_engine(excerpt.squeezed)
        if model_name is None:
            local_name = find_local_model_name(excerpt) if engine in LOCAL_ENGINES else None
            stated_names = [local_name] if local_name else settings.words("model")
            model_name, known = find_named_model(stated_names, excerpt.text)
            model = known.dimensions() if known else None
        return cls(
            excerpt=excerpt,
            settings=settings,
            engine=engine,
            model_name=model_name,
            model=model,
            machine=machine or find_named_machine(excerpt.text),
            crash_site=find_crash_site(excerpt),
        )

    def mentions(self, pattern: str) -> bool:
        """Return whether the squeezed excerpt has `pattern`, which must be in lower case."""
        return bool(phrase(pattern).search(self.excerpt.squeezed))

    @property
    def message_kind(self) -> MessageKind | None:
        """The kind of the message that reports the failure."""
        return self.excerpt.message.kind if self.excerpt.message else None

    @property
    def message(self) -> str:
        """The squeezed text of that message, or "" if there is none."""
        return self.excerpt.message.text if self.excerpt.message else ""

    @property
    def site(self) -> SiteKind | None:
        """What the job was doing when it died."""
        return self.crash_site.kind if self.crash_site else None

    @cached_property
    def local(self) -> LocalLog:
        """The figures that an engine in `LOCAL_ENGINES` logs."""
        return LocalLog(self.excerpt, self.model_name, self.model)

    @cached_property
    def allocation(self) -> FailedAllocation | None:
        """The allocation that failed."""
        if self.message_kind in _KINDS_WITH_A_SIZE:
            return read_failed_allocation(self.message)
        return None

    @cached_property
    def gpu(self) -> GpuSnapshot | None:
        """The GPU's memory at the failure."""
        if self.message_kind is MessageKind.GPU_ALLOCATOR:
            return read_gpu_snapshot(self.message)
        return None

    @property
    def allocation_is_large(self) -> bool:
        """Whether the failed tensor matters by itself, being at least a fiftieth of a GPU."""
        if self.allocation is None:
            return False
        return self.allocation.num_bytes >= (self.vram_bytes or _TYPICAL_VRAM_BYTES) / 50

    @property
    def vram_bytes(self) -> int | None:
        """The size of one GPU's memory."""
        if self.gpu:
            return self.gpu.total_bytes
        if stated_bytes := find_size(self.excerpt.squeezed, r"total_gpu_memory [(=] {}"):
            return stated_bytes
        if self.machine and self.machine.cards:
            return self.machine.cards[0].total_bytes
        return None

    @cached_property
    def ram_bytes(self) -> int | None:
        """The size of one host's RAM."""
        if match := _STATED_RAM.search(self.excerpt.text):
            number = match[1] or match[3]
            unit = match[2] or match[4]
            return to_bytes(number, unit.lower())
        if stated_by_ray := find_size(self.excerpt.squeezed, r"was [\d.]+gb / {}"):
            return stated_by_ray
        if self.machine and not self.machine.ram_is_assumed:
            return self.machine.hardware.cpu.total_bytes
        return None

    @cached_property
    def local_ranks(self) -> int:
        """The fewest ranks on a host that agree with the log."""
        seen_ranks = phrase(r"local_rank\W{1,2}(\d{1,2})").findall(self.excerpt.squeezed)
        num_seen = max((int(rank) + 1 for rank in seen_ranks), default=1)
        stated = self.settings.count("local_ranks") or self.settings.count("tensor_ranks")
        if stated:
            return max(stated, num_seen)

        # Several ranks are taken to fill one host before they spread to the next.
        if world_size := self.settings.count("world_size"):
            return max(num_seen, min(world_size, _MAX_LOCAL_RANKS))
        if self.machine and num_seen > 1:
            return max(num_seen, min(len(self.machine.cards), _MAX_LOCAL_RANKS))
        return num_seen

    @property
    def num_hosts(self) -> int:
        """How many hosts the job ran on."""
        if stated := self.settings.count("hosts"):
            return stated
        implied = (self.settings.count("world_size") or 1) // self.local_ranks
        return max(implied, self.machine.hosts if self.machine else 1)

    @cached_property
    def num_shards(self) -> int:
        """How many GPUs share the weights. Where the log does not say, it is as many as could."""
        num_stages = self.settings.count("stages") or 1
        if tensor_ranks := self.settings.count("tensor_ranks"):
            return tensor_ranks * num_stages
        if self.engine in _ENGINES_ON_ONE_GPU_BY_DEFAULT:
            return num_stages
        return max(self.local_ranks * self.num_hosts, self.machine.gpus if self.machine else 1)

    @cached_property
    def trains(self) -> bool:
        """Whether the job was training."""
        if self.engine in _INFERENCE_ENGINES:
            return self.site in (SiteKind.BACKWARD, SiteKind.OPTIMIZER)
        return self.engine == "ColossalAI" or self.mentions(_TRAINING_WORDS)

    @cached_property
    def has_adapter(self) -> bool:
        """Whether the job used LoRA or another adapter."""
        # "Exploration" and LoRAX, which is a server, are not LoRA.
        return self.mentions(rf"peft{_NOT_OFF}|(?<!exp)lora(?!x){_NOT_OFF}|adapter(_v2)?\.py")

    @cached_property
    def offloads(self) -> bool:
        """Whether the job kept some of its weights or state off the GPUs."""
        return self.engine == "FlexGen" or self.mentions(f"offload{_NOT_OFF}|gemini")

    @cached_property
    def has_uncounted_quantization(self) -> bool:
        """Whether the weights were quantized in a way that the model's dimensions do not count."""
        if self.model and self.model.quantization:
            return False
        if self.settings.words("quantization"):
            return True
        return self.mentions(rf"load_in_[48]bit{_NOT_OFF}|bitsandbytes/|gguf|qlora")

    @cached_property
    def value_bytes(self) -> int:
        """The size of a value in the job's dtype, which has 16 bits unless the log says."""
        dtypes = self.settings.words("dtype")
        is_float32 = dtypes and re.search(r"float32|fp32|32-true", dtypes[0])
        return 4 if is_float32 else 2

    @property
    def weights_bytes(self) -> int | None:
        """The size of the weights on all GPUs together, if they are known to be there."""
        if self.model and not self.offloads and not self.has_uncounted_quantization:
            return self.model.weights_bytes(self.value_bytes)
        return None
