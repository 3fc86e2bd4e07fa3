"""Cross-compiles the quantized kernels for Arm, and checks every format's products under QEMU.

apt install g++-aarch64-linux-gnu qemu-user
python -m tests.backend.kernels.arm_check [COMPILER FLAGS, such as -march=armv8.2-a+dotprod]
"""

import ctypes
import itertools
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from outsize.backend.kernels import library
from outsize.backend.kernels.native_weights import describe_packed_tensor
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from tests.backend.kernels import test_scaled
from tests.backend.kernels.test_quantized import exact_tokens
from tests.support.blocks import QUANTIZED, random_blocks

NATIVE = Path(library.__file__).with_name("native")
FLAGS = "-std=gnu++17 -O3 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wno-psabi"
PADDING = bytes(64)  # It keeps an offset from being null.


def weights(folder):
    """Yield the name, the packed form and the values of a matrix in each format."""
    for name in QUANTIZED:
        data, values = random_blocks(name, 40, 512)
        (extent,) = BlockLayout(FORMATS[name], values.shape, ("", 0)).tensor().extents
        yield name, extent.operand(data.flatten().clone()), values
    for name, format in test_scaled.NATIVE.items():
        extent, values = test_scaled.stored_matrix(folder / name, format)
        yield name, test_scaled.operand(extent), values


def encode_call(weight, x):
    """Return what the driver reads for one product."""
    args = describe_packed_tensor(weight)
    storage = weight.cells[0].untyped_storage()
    memory = PADDING + ctypes.string_at(storage.data_ptr(), storage.nbytes())
    pointers = [(args, "data"), (args, "factor")]
    pointers += [(args.groups, name) for name in ("scales", "zeros", "index")]
    for owner, name in pointers:
        if address := getattr(owner, name):
            setattr(owner, name, address - storage.data_ptr() + len(PADDING))
    if args.codebook:
        args.codebook = len(memory)
        memory += weight.extent.packing.format.codebook.tobytes()
    x_bytes = x.view(torch.uint8).numpy().tobytes()
    sizes = (len(memory) + len(x_bytes), len(memory), library.DTYPE_CODES[x.dtype], len(x))
    return struct.pack("4q", *sizes) + bytes(args) + memory + x_bytes


def main(folder):
    driver = folder / "driver"
    source = Path(__file__).with_name("arm_driver.cpp")
    compiler = ["aarch64-linux-gnu-g++", *FLAGS.split(), *sys.argv[1:], "-static", f"-I{NATIVE}"]
    subprocess.run([*compiler, source, "-o", driver], check=True)
    failures = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["qemu-aarch64", driver], **pipes) as arm:
        for name, weight, values in weights(folder):
            for count, dtype in itertools.product((1, 3, 10), (torch.float32, torch.bfloat16)):
                x = exact_tokens(count, values.shape[1]).to(dtype)
                arm.stdin.write(encode_call(weight, x))
                arm.stdin.flush()
                exact = x.double() @ values.double().T
                reply = bytearray(arm.stdout.read(4 * exact.numel()))
                out = torch.frombuffer(reply, dtype=torch.float32).view(exact.shape)
                if not (out - exact).abs().max() < 1e-4 * exact.abs().max():
                    failures.append(f"{name} is wrong with {count} tokens in {dtype}.")
            print("checked", name, flush=True)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
