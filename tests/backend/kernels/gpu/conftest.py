import pytest
import torch

from outsize.backend.kernels.gpu import TritonKernels
from tests.support.triton import ROUNDING


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreted),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=ROUNDING, ids=str)
def dtype(request, device):
    if request.param is torch.bfloat16:
        if device == "cpu":
            pytest.skip("Triton's interpreter cannot multiply bfloat16")
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            pytest.skip("this card has no bfloat16")
    return request.param


@pytest.fixture
def kernels():
    """Kernels of which none may have given way to its reference."""
    kernels = TritonKernels()
    yield kernels
    assert set(kernels.launcher.verdicts.values()) <= {None}
