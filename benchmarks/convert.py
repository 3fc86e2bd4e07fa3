"""Converts checkpoints of several times the budget, from a cold disk, and checks the peak from outside."""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks import measure, peers
from benchmarks.measure import MiB

_BUDGET_BYTES = 1024 * MiB
_LAYERS, _HIDDEN, _HEADS, _VOCABULARY, _PARTS = 32, 2560, 32, 50272, 8  # OPT-2.7B


def _write_part(path: Path, number: int) -> None:
    """In a process of its own, which holds only this part."""
    import torch

    own = _HIDDEN // _PARTS
    split = {
        "self_attn.qkv_proj.weight": (3 * own, _HIDDEN),
        "self_attn.qkv_proj.bias": (3 * own,),
        "self_attn.out_proj.weight": (_HIDDEN, own),
        "fc1.weight": (4 * own, _HIDDEN),
        "fc1.bias": (4 * own,),
        "fc2.weight": (_HIDDEN, 4 * own),
    }
    norms = [
        f"{norm}_layer_norm.{kind}"
        for norm in ("self_attn", "final")
        for kind in ("weight", "bias")
    ]
    copied = [
        f"layers.{n}.{name}"
        for n in range(_LAYERS)
        for name in (*norms, "self_attn.out_proj.bias", "fc2.bias")
    ]
    shared = {"embed_positions.weight": (2050, _HIDDEN)}
    shared |= dict.fromkeys([*copied, "layer_norm.weight", "layer_norm.bias"], (_HIDDEN,))
    shapes = {f"layers.{n}.{name}": shape for n in range(_LAYERS) for name, shape in split.items()}
    shapes["embed_tokens.weight"] = _VOCABULARY // _PARTS, _HIDDEN
    tensors = {}
    for seed, group in ((0, shared), (1 + number, shapes)):
        torch.manual_seed(seed)
        tensors |= {
            f"decoder.{name}": torch.randn(shape).mul_(0.02).half() for name, shape in group.items()
        }
    settings = argparse.Namespace(
        decoder_layers=_LAYERS,
        decoder_embed_dim=_HIDDEN,
        decoder_ffn_embed_dim=4 * _HIDDEN,
        decoder_attention_heads=_HEADS,
        activation_fn="relu",
        decoder_learned_pos=True,
        no_scale_embedding=True,
    )
    torch.save({"model": tensors, "cfg": {"model": settings}}, path)


def write_metaseq(folder: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.starmap(
            _write_part, [(folder / f"reshard-model_part-{n}.pt", n) for n in range(_PARTS)]
        )


def _convert(name: str, model: object, files: Path, *flags: str) -> list[str]:
    with tempfile.TemporaryDirectory(dir=peers.HOME) as folder:
        command = [
            sys.executable,
            "-m",
            "outsize",
            "convert",
            model,
            "--out",
            Path(folder) / "out",
            *flags,
        ]
        result = measure.run([*command, "--ram", f"{_BUDGET_BYTES}B", "--json"], cold=[files])
    report, planned_bytes = result.output, result.output["planned_peak"]["ram"]
    if not result.peak_bytes <= planned_bytes <= _BUDGET_BYTES:
        raise SystemExit(
            f"{name}: the peak was {result.peak_bytes:,} bytes, and the plan {planned_bytes:,}."
        )
    peaks = [f"{num_bytes / MiB:.0f} MiB" for num_bytes in (planned_bytes, result.peak_bytes)]
    return [name, f"{report['weights_bytes'] / 1e9:.1f} GB", *peaks, f"{report['seconds']:.0f} s"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    peers.HOME.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=peers.HOME) as folder:
        write_metaseq(Path(folder))
        rows = [
            _convert(f"OPT-2.7B's shape, random, in {_PARTS} metaseq parts", folder, Path(folder))
        ]
    files = measure.model_folder()
    rows.append(_convert("SmolLM2-1.7B-Instruct", measure.MODEL, files))
    rows.append(_convert("The same, `--dtype float16`", measure.MODEL, files, "--dtype", "float16"))
    measure.print_table(["Checkpoint", "Written", "Planned", "Measured", "Time"], rows)


if __name__ == "__main__":
    main()
