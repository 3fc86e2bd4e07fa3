"""Compares `outsize plan --engine llama.cpp` with the buffers that llama.cpp logs on the CPU."""

import argparse
import re
import subprocess
from collections import Counter
from pathlib import Path

from benchmarks import commands, peers, report
from benchmarks.measure import MiB

_CONTEXTS = (2048, 8192)
_BUFFER = re.compile(r"(model|KV|RS|compute|output) buffer size += +([\d.]+) MiB")
_PART_NAMES = {"model": "weights", "KV": "KV cache", "RS": "KV cache"}
_TOLERANCES = {"weights": 0.02, "KV cache": 0.02, "total": 0.1}


def _logged_bytes(gguf: Path, context_tokens: int) -> Counter[str]:
    """Load a model in llama.cpp, and add up its buffers.

    Repacking is off, since llama.cpp logs a repacked tensor twice: in the mapped file and again.
    """
    program = peers.build_llama_cpp() / "llama-batched-bench"
    flags = f"-c {context_tokens} -npp 1 -ntg 1 -npl 1 --no-repack --fit off --verbose".split()
    done = subprocess.run([program, "-m", gguf, *flags], capture_output=True, check=True)
    sizes: Counter[str] = Counter()
    for buffer, mebibytes in _BUFFER.findall(done.stderr.decode(errors="replace")):
        for part in (_PART_NAMES.get(buffer, "working"), "total"):
            sizes[part] += int(float(mebibytes) * MiB)
    return sizes


def main() -> None:
    """Print the error of each part of the plan, for each model at two contexts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggufs", type=Path, nargs="+")
    rows = []
    checks = []
    for gguf in parser.parse_args().ggufs:
        for context_tokens in _CONTEXTS:
            flags = f"--engine llama.cpp --hardware cpu --ram 1TiB --context {context_tokens}"
            plan = commands.plan(gguf, [*flags.split(), "--random-weights"])
            planned = {part["name"]: part["bytes"] for part in plan["parts"]}
            planned["total"] = plan["planned_peak"]["ram"]
            logged = _logged_bytes(gguf, context_tokens)
            row = [gguf.name, f"{context_tokens:,}"]
            for part in ("weights", "KV cache", "working", "total"):
                error = planned[part] / logged[part] - 1
                row.append(f"{logged[part] / MiB:,.0f} MiB, {error:+.1%}")
                if part in _TOLERANCES:
                    checks.append(abs(error) <= _TOLERANCES[part])
            rows.append(row)
    report.print_table(["Model", "Context", "Weights", "Cache", "Compute", "Total"], rows)
    report.exit_with(checks)


if __name__ == "__main__":
    main()
