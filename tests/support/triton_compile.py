"""Compiles every Triton program for one kind of card, without having it.

    python -m tests.support.triton_compile 86 [FORMAT ...]

It prints a line of JSON for each program, with the resources that it takes.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.launcher import Launcher
from outsize.backend.kernels.gpu.samples import KernelSamples
from tests.support import quantized
from tests.support.blocks import QUANTIZED


class AbsentCard:
    """As much of a driver as Triton needs to specialize and compile a program."""

    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class CompilingLauncher(Launcher):
    """Compiles what would be launched, for the very arguments that it would be given."""

    def __init__(self, capability):
        super().__init__()
        self.has_tensor_cores = capability >= 80
        self._kernel = None
        self._seen = set()

    def try_launch(self, kernel, variant, launch, trial):
        self._kernel = kernel
        if kernel.startswith("experts"):  # It launches nothing until it is used.
            trial()
        launch()
        return True

    def queue(self, program, grid, args, constants):
        compiled = self.program(program).warmup(*args, grid=grid, **constants)
        if compiled.hash not in self._seen:
            self._seen.add(compiled.hash)
            fields = {"kernel": self._kernel, "program": program, **resources(compiled)}
            print(json.dumps(fields), flush=True)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shared_bytes = compiled.metadata.shared
    return {"shared_bytes": shared_bytes, "registers": registers, "stack_bytes": stack_bytes}


def main(capability, formats):
    driver.set_active(AbsentCard(capability))
    kernels = TritonKernels(CompilingLauncher(capability))
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    samples = KernelSamples(kernels, torch.device("cpu"), dtype)
    formats = formats or [*QUANTIZED, *quantized.SCALED_FORMATS]
    samples.run_all([name for name in formats if name in QUANTIZED])
    for name in formats:
        if name in quantized.SCALED_FORMATS:
            with tempfile.TemporaryDirectory() as folder:
                _, extent = quantized.stored_matrix(name, Path(folder), 192, 640)
                samples.multiply(kernels.prepare(quantized.operand(extent)))
    samples.multiply(kernels.prepare(torch.zeros(256, 1024, dtype=torch.bfloat16)))

    wide = KernelSamples(kernels, torch.device("cpu"), torch.float32)
    wide.multiply(wide.block_weight("Q4_K"))
    for num_tokens in (1, 40):
        for key_dim, value_dim in ((64, 64), (192, 128), (256, 256), (576, 512)):
            samples.attend(num_tokens, key_dim, value_dim)
        wide.attend(num_tokens, 256, 256)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
