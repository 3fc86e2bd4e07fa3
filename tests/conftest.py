import contextlib
import gc
import os
import shutil

import hypothesis
import pytest
import torch
import transformers
from huggingface_hub import constants

from tests.support import gpu_double, parity, tiny, triton

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
hypothesis.settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("interpreted") and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton, and TRITON_INTERPRET=1")
    gc.freeze()  # or each engine's closing collection walks all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory, worker_id):
    """Speeds measured beside other tests must not end up in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        if (
            worker_id != "master"
        ):  # threads that spin for a core held by another worker are very slow
            patch.setenv("OMP_NUM_THREADS", "1")
            torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def _interpreter(request):
    is_interpreted = request.node.get_closest_marker("interpreted")
    with triton.quick_interpreter() if is_interpreted else contextlib.nullcontext():
        yield


@pytest.fixture(
    params=[
        pytest.param("double", marks=pytest.mark.interpreted),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def triton_gpu(request):
    with gpu_double.fixed_rates():
        yield gpu_double.TritonGpu(is_real=request.param == "cuda")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny chat model with a tokenizer. Tests must not change it."""
    folder = tmp_path_factory.mktemp("llama")
    tiny.save_tiny("llama", folder, vocab_size=260, max_position_embeddings=2048, eos_token_id=257)
    tiny.save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def plain_llama(llama):
    return transformers.AutoModelForCausalLM.from_pretrained(llama).eval()


@pytest.fixture(scope="session")
def llama_references(plain_llama):
    return [parity.reference(plain_llama, prompt) for prompt in parity.PROMPTS]


@pytest.fixture
def copy_of_llama(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")
