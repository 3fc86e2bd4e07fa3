"""Works out from a traceback what the program was doing when it died."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from outsize.tools.explain.excerpt import Excerpt
from outsize.tools.explain.lines import any_of, phrase, squeeze
from outsize.tools.explain.messages import OTHER_ERROR


class SiteKind(Enum):
    """What a program was doing. Each value completes "The traceback ends in ..."."""

    LOAD = "loading the model"
    SAVE = "gathering the weights to save them"
    OPTIMIZER = "the optimizer"
    KV = "making the KV cache"
    LOGITS = "the logits or the loss"
    SCORES = "attention"
    GRAPHS = "capturing CUDA graphs"
    BACKWARD = "the backward pass"
    FORWARD = "the forward pass"


# A frame is of the first kind whose pattern it matches.
_SITE_PATTERNS = {
    SiteKind.LOGITS: any_of(
        r"logits|lm_head|logprobs|log_probs|logps",
        r"cross_?entropy|log_softmax|loss_fct|loss_utils",
        r"sampler\.py|dummy_sampler|warming up sampler",
    ),
    SiteKind.KV: any_of(
        r"kv_?cache|cache_engine|_gpu_cache|initialize_cache|init_cache|memory_pool\.py",
        r"cache_utils|key_cache|layer_past|past_key_values?[\[.]|cat\(\W*past_",
    ),
    SiteKind.SCORES: any_of(
        r"softmax|att(n|ention)_(weights|scores|probs)|scores =",
        r"scaled_dot_product|eager_attention|baddbmm|matmul\(q",
        r"causal_mask|_attn_mask|attn_mask_utils",
    ),
    SiteKind.OPTIMIZER: any_of(
        r"exp_avg|optim(izer)?[._]?step|/optim/|adamw?\.py|_init_group",
        r"initialize_optimizer|_configure_\w{0,9}optimizer",
        r"(_optim|_optimizer|stage3|stage_1_and_2)\.py.{0,20}in (step|__init__)",
    ),
    SiteKind.SAVE: any_of(
        r"(?<!load_)(?<!from_)state_dict\(\)|state_dict_hook|in state_dict",
        r"save_model|save_pretrained|save_checkpoint|\W save$",
    ),
    SiteKind.LOAD: any_of(
        r"from_pretrained|load_(model|weights|state_dict|checkpoint|pretrained)|torch\.load",
        r"create_weights|get_model|model_loader|process_weights",
        r"set_module_tensor|in _apply|in convert|parameter\(|model\.(to|cuda|half)\(",
        r"loading (the )?(model|weights|checkpoint shards)|\W load$",
    ),
    SiteKind.GRAPHS: r"capture_model|\.capture\(|graph_capture",
    SiteKind.BACKWARD: r"backward",
    SiteKind.FORWARD: r"forward|prefill",
}
_SITE_PHRASES = {kind: phrase(pattern) for kind, pattern in _SITE_PATTERNS.items()}

# The first line of a frame, as Python, rich and IPython print it.
_FRAME_START = re.compile(r"""File ["']|\.py(?::\d+)? in |Cell In|File \S{1,300}:\d""")

# Frames that only pass a call along.
_PLUMBING = phrase(
    any_of(
        r"torch/(nn/modules/(module|linear)|utils/_|_dynamo|_ops|_tensor)",
        r"accelerate/hooks",
        r"call_impl",
    )
)
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception|Interrupt))(?::|$)")

# Exceptions that speak of memory, or only report the end of another process.
_MEMORY_OR_ECHO = re.compile(
    any_of(
        r"memory",
        r"childfailed|calledprocess|processexited|signal|sigkill|killed|died|dead|exited|bus error",
        r"nccl|gloo|connection|broken ?pipe|eof|timed? ?out",
        r"actor|initialization failed|failed to start|cancelled",
        # Some only say that something failed, which a lack of memory makes many things do.
        r"\boom\b|alloc|cublas|cudnn|unknown error|device not ready|internal|device ?lost",
        r"(failed|unable) to (load|create|init)|error loading model|terminated|crashed|stopped",
        r"exit (code|status)|\b500\b|\bbuffer\b|^\w+:?$",
    ),
    re.IGNORECASE,
)

# How far back from the failure a traceback is looked for, in one rank's lines.
_MAX_TRACEBACK_LINES = 300
# How many ranks' lines may be mixed in with it.
_MAX_INTERLEAVED_RANKS = 8
# How many lines count as just before the failure.
_NUM_LAST_LINES = 6
# How many of the innermost frames can name the tensor.
_NUM_INNER_FRAMES = 3

_MAX_LINE_CHARACTERS = 500
_MAX_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class CrashSite:
    """What the program was doing when it died."""

    kind: SiteKind
    is_traced: bool
    """Whether a traceback shows it. Otherwise it is only what the log last spoke of."""


def find_crash_site(excerpt: Excerpt) -> CrashSite | None:
    """Return the site that the traceback shows or, with no traceback, that the last lines do."""
    frames = _split_frames(_last_traceback(_lines_of_traced_rank(excerpt)))
    kind = _site_of_traceback(frames) if frames else _site_of_last_lines(excerpt)
    return CrashSite(kind, is_traced=bool(frames)) if kind else None


def find_other_error(excerpt: Excerpt) -> str | None:
    """Return the first error near the end that is not about memory or another process."""
    for line in excerpt.before[-_MAX_TRACEBACK_LINES:]:
        if OTHER_ERROR.search(squeeze(line.text[:_MAX_LINE_CHARACTERS])):
            return line.text[:_MAX_QUOTED_CHARACTERS]
        is_exception = _EXCEPTION.match(line.text)
        if is_exception and not _MEMORY_OR_ECHO.search(line.text[:_MAX_LINE_CHARACTERS]):
            return line.text[:_MAX_QUOTED_CHARACTERS]
    return None


def _lines_of_traced_rank(excerpt: Excerpt) -> list[str]:
    """Return the failed rank's lines before the failure.

    If only other ranks have a traceback, it returns the last one's lines, since ranks fail alike.
    """
    recent = excerpt.before[-_MAX_INTERLEAVED_RANKS * _MAX_TRACEBACK_LINES :]
    traced_sources = [line.source for line in recent if _FRAME_START.search(line.text)]
    source = excerpt.after[0].source if excerpt.after else ""
    if traced_sources and source not in traced_sources:
        source = traced_sources[-1]
    return [line.text for line in recent if line.source == source][-_MAX_TRACEBACK_LINES:]


def _last_traceback(lines: Sequence[str]) -> Sequence[str]:
    """Return the lines from the start of the last traceback that leads to the failure."""
    headers = [index for index, line in enumerate(lines) if "Traceback (most" in line]
    header = max(headers, default=0)
    start = header
    # A traceback that ends in an exception of its own, well before the failure, is an earlier one.
    for index in range(header + 1, len(lines) - _NUM_LAST_LINES):
        if _EXCEPTION.match(lines[index]):
            start = index + 1
    return lines[start:]


def _split_frames(lines: Sequence[str]) -> list[str]:
    """Return the squeezed text of each frame with its line of code, from the innermost out."""
    frames: list[str] = []
    for line in lines:
        if _FRAME_START.search(line):
            frames.append("")
        if frames:
            frames[-1] += squeeze(line[-_MAX_LINE_CHARACTERS:])
    return frames[::-1]


def _site_of(squeezed_text: str) -> SiteKind | None:
    for kind, pattern in _SITE_PHRASES.items():
        if pattern.search(squeezed_text):
            return kind
    return None


def _site_of_last_lines(excerpt: Excerpt) -> SiteKind | None:
    """Return what the log last spoke of, leaving out commands and lists of settings."""
    for line in reversed(excerpt.before[-_NUM_LAST_LINES:]):
        if "--" in line.text or line.text.count("=") >= 2:
            continue
        # Patterns that need a boundary before a word find one in the colon.
        if kind := _site_of(squeeze(f":{line.text[-_MAX_LINE_CHARACTERS:]}")):
            return kind
    return None


def _site_of_traceback(frames: Sequence[str]) -> SiteKind | None:
    """Return the tensor that the innermost frames name, or else the phase that any frame does.

    Outer frames cannot name a tensor, since they pass masks and caches along.
    """
    sites = [_site_of(frame) for frame in frames]
    own_sites = [
        site for site, frame in zip(sites, frames, strict=True) if not _PLUMBING.search(frame)
    ]
    inner_sites = own_sites[:_NUM_INNER_FRAMES]
    is_in_forward = any("inforward" in frame for frame in frames)

    makes_state = SiteKind.KV in inner_sites or SiteKind.OPTIMIZER in inner_sites
    if SiteKind.LOAD in sites and not is_in_forward and not makes_state:
        return SiteKind.LOAD
    return _named_tensor(inner_sites) or _phase(sites, is_in_forward=is_in_forward)


def _named_tensor(inner_sites: Sequence[SiteKind | None]) -> SiteKind | None:
    if SiteKind.LOGITS in inner_sites and inner_sites[0] is SiteKind.SCORES:
        return SiteKind.LOGITS  # The sampler has a softmax too.
    for site in inner_sites:
        if site in (SiteKind.LOGITS, SiteKind.KV, SiteKind.SCORES):
            return site
        if site is SiteKind.FORWARD:
            break
    return None


def _phase(sites: Sequence[SiteKind | None], *, is_in_forward: bool) -> SiteKind | None:
    for phase in (SiteKind.BACKWARD, SiteKind.GRAPHS):
        if phase in sites:
            return phase
    if is_in_forward:
        return SiteKind.FORWARD
    for phase in (SiteKind.SAVE, SiteKind.KV, SiteKind.OPTIMIZER, SiteKind.FORWARD):
        if phase in sites:
            return phase
    return None
