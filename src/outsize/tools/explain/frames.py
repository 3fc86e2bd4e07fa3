"""Where in the program it died, by its traceback."""

import re
from dataclasses import dataclass
from enum import Enum

from outsize.tools.explain.excerpt import Excerpt
from outsize.tools.explain.lines import phrase, squeezed


class SiteKind(Enum):
    LOAD = "loading the model"
    SAVE = "gathering the weights to save them"
    OPTIMIZER = "the optimizer"
    KV = "making the KV cache"
    LOGITS = "the logits or the loss"
    SCORES = "attention"
    GRAPHS = "capturing CUDA graphs"
    BACKWARD = "the backward pass"
    FORWARD = "the forward pass"


# The first that a frame matches is its site.
_SITES = {
    SiteKind.LOGITS: r"logits|lm_head|cross_?entropy|log_softmax|logprobs|log_probs|logps|sampler\.py|dummy_sampler"
    r"|loss_fct|loss_utils|warming up sampler",
    SiteKind.KV: r"kv_?cache|cache_engine|_gpu_cache|initialize_cache|init_cache|cache_utils|key_cache|layer_past"
    r"|past_key_values?[\[.]|memory_pool\.py|cat\(\W*past_",
    SiteKind.SCORES: r"softmax|att(n|ention)_(weights|scores|probs)|scaled_dot_product|eager_attention|baddbmm|causal_mask"
    r"|_attn_mask|attn_mask_utils|scores =|matmul\(q",
    SiteKind.OPTIMIZER: r"exp_avg|optim(izer)?[._]?step|/optim/|adamw?\.py|_init_group|initialize_optimizer"
    r"|_configure_\w{0,9}optimizer|(_optim|_optimizer|stage3|stage_1_and_2)\.py.{0,20}in (step|__init__)",
    SiteKind.SAVE: r"(?<!load_)(?<!from_)state_dict\(\)|state_dict_hook|save_model|save_pretrained|save_checkpoint"
    r"|in state_dict|\W save$",
    SiteKind.LOAD: r"from_pretrained|load_(model|weights|state_dict|checkpoint|pretrained)|create_weights|get_model"
    r"|model_loader|set_module_tensor|in _apply|in convert|parameter\(|model\.(to|cuda|half)\(|torch\.load"
    r"|loading (the )?(model|weights|checkpoint shards)|process_weights|\W load$",
    SiteKind.GRAPHS: r"capture_model|\.capture\(|graph_capture",
    SiteKind.BACKWARD: r"backward",
    SiteKind.FORWARD: r"forward|prefill",
}
_PATTERNS = {site: phrase(pattern) for site, pattern in _SITES.items()}
_FRAME_START = re.compile(r"""File ["']|\.py(?::\d+)? in |Cell In|File \S{1,300}:\d""")
_PLUMBING = phrase(
    r"torch/(nn/modules/(module|linear)|utils/_|_dynamo|_ops|_tensor)|accelerate/hooks|call_impl"
)
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception|Interrupt))(?::|$)")
# These report another process's end.
_ECHO = re.compile(
    r"(?i)memory|childfailed|calledprocess|processexited|signal|sigkill|killed|died|nccl|gloo|connection|broken ?pipe"
    r"|eof|timed? ?out|actor|initialization failed|failed to start|dead|cancelled|exited|bus error"
)
_MAX_LINES, _LOOSE_LINES, _INNER_FRAMES, _LINE_CHARACTERS = 300, 6, 3, 500


@dataclass(frozen=True)
class CrashSite:
    site: SiteKind
    is_traced: bool
    """Otherwise it is only what the log last spoke of."""


def find_place(excerpt: Excerpt) -> CrashSite | None:
    near = excerpt.before[-8 * _MAX_LINES :]
    sources = [line.source for line in near if _FRAME_START.search(line.text)]
    own = excerpt.after[0].source if excerpt.after else ""
    source = own if own in sources or not sources else sources[-1]  # ranks fail alike
    lines = [line.text for line in near if line.source == source][-_MAX_LINES:]
    start = max((n for n, line in enumerate(lines) if "Traceback (most" in line), default=0)
    # A traceback that ends in an exception of its own is an earlier one's.
    start = max(
        (
            n + 1
            for n, line in enumerate(lines[:-_LOOSE_LINES])
            if n > start and _EXCEPTION.match(line)
        ),
        default=start,
    )
    if frames := _frames(lines[start:]):
        site = _traced_site(frames)
        return site and CrashSite(site, is_traced=True)
    loose = [
        line.text
        for line in excerpt.before[-_LOOSE_LINES:]
        if "--" not in line.text and line.text.count("=") < 2
    ]
    site = next(
        filter(
            None, (_site_of(squeezed(f":{line[-_LINE_CHARACTERS:]}")) for line in reversed(loose))
        ),
        None,
    )
    return site and CrashSite(site, is_traced=False)


def _frames(lines: list[str]) -> list[str]:
    """Each with its line of code, from the innermost out."""
    frames: list[str] = []
    for line in lines:
        if _FRAME_START.search(line):
            frames.append("")
        if frames:
            frames[-1] += squeezed(line[-_LINE_CHARACTERS:])
    return frames[::-1]


def _site_of(frame: str) -> SiteKind | None:
    return next((site for site, pattern in _PATTERNS.items() if pattern.search(frame)), None)


def _traced_site(frames: list[str]) -> SiteKind | None:
    """A tensor is named only by the innermost frames, since outer ones pass masks and caches along. A phase, by any."""
    sites = [_site_of(frame) for frame in frames]
    inner = [
        site for site, frame in zip(sites, frames, strict=True) if not _PLUMBING.search(frame)
    ][:_INNER_FRAMES]
    is_computing = any("inforward" in frame for frame in frames)
    if (
        SiteKind.LOAD in sites
        and not is_computing
        and not {SiteKind.KV, SiteKind.OPTIMIZER} & set(inner)
    ):
        return SiteKind.LOAD
    if SiteKind.SCORES in inner[:1] and SiteKind.LOGITS in inner:  # the sampler has a softmax too
        return SiteKind.LOGITS
    for site in inner:
        if site in (SiteKind.LOGITS, SiteKind.KV, SiteKind.SCORES):
            return site
        if site is SiteKind.FORWARD:
            break
    phases = (
        SiteKind.GRAPHS,
        *[SiteKind.SAVE, SiteKind.KV, SiteKind.OPTIMIZER] * (not is_computing),
        SiteKind.FORWARD,
    )
    if SiteKind.BACKWARD in sites:
        return SiteKind.BACKWARD
    return next(
        (site for site in phases if site in sites), SiteKind.FORWARD if is_computing else None
    )


def other_error(excerpt: Excerpt) -> str | None:
    """The first exception near the end that neither speaks of memory nor echoes another process's end."""
    errors = (line.text for line in excerpt.before[-_MAX_LINES:] if _EXCEPTION.match(line.text))
    return next(
        (error[:200] for error in errors if not _ECHO.search(error[:_LINE_CHARACTERS])), None
    )
