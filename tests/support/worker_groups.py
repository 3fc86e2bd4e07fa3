"""Real ranks over Gloo that serve one tiny model after another, since starting them takes longer
than a test.
"""

import contextlib
import gc
from unittest import mock

import torch
import transformers

from outsize.distributed.worker_group import WorkerGroup
from outsize.utils.reporter import Reporter
from tests.support import parity
from tests.support.gpu_double import GpuDouble


def _ready(_):
    """In each follower, as `parity.prepare` and conftest.py do here."""
    mock.patch("outsize.inference.startup.traces.slab_bytes", return_value=13_000).start()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    gc.collect = (
        gc.freeze
    )  # a real one walks all of torch and transformers, each time that a model is unloaded


def use_a_gpu_double(rank):
    """For good, on any rank.

    Gloo then carries the double's tensors through RAM, as it would a card's.
    """
    gpu = GpuDouble().__enter__()
    rank.links._device = gpu.torch_device
    mock.patch("outsize.inference.startup.environment.choose_accelerator", return_value=gpu).start()
    mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]).start()


@contextlib.contextmanager
def started(count):
    with contextlib.closing(WorkerGroup.spawn(count, 1, Reporter())) as workers:
        with workers.phase("starting"):
            workers.ask(_ready)
        yield workers


def assert_split_matches(workers, folder, references, parallel, **options):
    """Run streamed, with several chunks a step and the cache spilled; then resident, in batches."""
    builder = parity.prepare(folder, workers=workers, parallel=parallel, **options)
    parity.assert_parity(builder, references[:1], [parity.LAYER_MAJOR])
    parity.assert_batches(builder, references, parity.Placement(chunk_tokens=24))
