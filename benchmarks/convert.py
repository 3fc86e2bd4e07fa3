"""Converts checkpoints of several times the budget from a cold disk, and checks the peaks."""

import argparse
import multiprocessing
from pathlib import Path

from benchmarks import checkpoints, commands, peers, report
from benchmarks.commands import Flags
from benchmarks.measure import GiB, MiB

_BUDGET_BYTES = GiB

# The shape of OPT-2.7B.
_NUM_LAYERS = 32
_HIDDEN_SIZE = 2560
_NUM_HEADS = 32
_VOCABULARY_SIZE = 50272
_NUM_POSITIONS = 2050
_NUM_PARTS = 8

_REPLICATED_VECTORS = (
    "self_attn_layer_norm.weight",
    "self_attn_layer_norm.bias",
    "final_layer_norm.weight",
    "final_layer_norm.bias",
    "self_attn.out_proj.bias",
    "fc2.bias",
)

_Shapes = dict[str, tuple[int, ...]]


def _replicated_shapes() -> _Shapes:
    """Return the tensors that are the same in every part."""
    shapes: _Shapes = {"embed_positions.weight": (_NUM_POSITIONS, _HIDDEN_SIZE)}
    for layer in range(_NUM_LAYERS):
        for name in _REPLICATED_VECTORS:
            shapes[f"layers.{layer}.{name}"] = (_HIDDEN_SIZE,)
    shapes["layer_norm.weight"] = (_HIDDEN_SIZE,)
    shapes["layer_norm.bias"] = (_HIDDEN_SIZE,)
    return shapes


def _sliced_shapes() -> _Shapes:
    """Return one part's slices of the other tensors."""
    slice_size = _HIDDEN_SIZE // _NUM_PARTS
    block: _Shapes = {
        "self_attn.qkv_proj.weight": (3 * slice_size, _HIDDEN_SIZE),
        "self_attn.qkv_proj.bias": (3 * slice_size,),
        "self_attn.out_proj.weight": (_HIDDEN_SIZE, slice_size),
        "fc1.weight": (4 * slice_size, _HIDDEN_SIZE),
        "fc1.bias": (4 * slice_size,),
        "fc2.weight": (_HIDDEN_SIZE, 4 * slice_size),
    }
    shapes: _Shapes = {}
    for layer in range(_NUM_LAYERS):
        for name, shape in block.items():
            shapes[f"layers.{layer}.{name}"] = shape
    shapes["embed_tokens.weight"] = (_VOCABULARY_SIZE // _NUM_PARTS, _HIDDEN_SIZE)
    return shapes


def _write_part(folder: Path, part: int) -> None:
    """Write one part. It runs in another process, since this one must not import torch."""
    import torch

    tensors = {}
    for seed, shapes in [(0, _replicated_shapes()), (1 + part, _sliced_shapes())]:
        torch.manual_seed(seed)
        for name, shape in shapes.items():
            tensors[f"decoder.{name}"] = torch.randn(shape).mul_(0.02).half()
    settings = argparse.Namespace(
        decoder_layers=_NUM_LAYERS,
        decoder_embed_dim=_HIDDEN_SIZE,
        decoder_ffn_embed_dim=4 * _HIDDEN_SIZE,
        decoder_attention_heads=_NUM_HEADS,
        activation_fn="relu",
        decoder_learned_pos=True,
        no_scale_embedding=True,
    )
    path = folder / f"reshard-model_part-{part}.pt"
    torch.save({"model": tensors, "cfg": {"model": settings}}, path)


def _write_metaseq(folder: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.starmap(_write_part, [(folder, part) for part in range(_NUM_PARTS)])


def _convert(name: str, model: object, flags: Flags = (), *, cold: Path) -> list[str]:
    """Convert a model whose files are under `cold`, and return its row of the table."""
    with peers.temporary_folder() as folder:
        flags = ["--out", folder / "out", *flags, "--ram", f"{_BUDGET_BYTES}B"]
        run = commands.outsize("convert", model, *flags, cold=[cold])
    if not run.peak_bytes <= run.planned_bytes <= _BUDGET_BYTES:
        raise SystemExit(
            f"{name}: the peak was {run.peak_bytes:,} bytes, and the plan {run.planned_bytes:,}."
        )
    return [
        name,
        f"{run.output['weights_bytes'] / 1e9:.1f} GB",
        f"{run.planned_bytes / MiB:.0f} MiB",
        f"{run.peak_bytes / MiB:.0f} MiB",
        f"{run.output['seconds']:.0f} s",
    ]


def main() -> None:
    """Convert each checkpoint, and print the table."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    with peers.temporary_folder() as folder:
        _write_metaseq(folder)
        name = f"OPT-2.7B's shape, random, in {_NUM_PARTS} metaseq parts"
        rows.append(_convert(name, folder, cold=folder))

    model = checkpoints.MODEL
    folder = checkpoints.download(model)
    rows.append(_convert("SmolLM2-1.7B-Instruct", model, cold=folder))
    rows.append(_convert("The same, `--dtype float16`", model, ["--dtype", "float16"], cold=folder))
    report.print_table(["Checkpoint", "Written", "Planned", "Measured", "Time"], rows)


if __name__ == "__main__":
    main()
