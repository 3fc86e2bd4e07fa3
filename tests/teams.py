"""Real ranks over Gloo that serve one tiny model after another, since starting them takes longer than a test."""

import contextlib
import gc
from unittest import mock

import torch
import transformers

from outsize.launch.team import Team
from outsize.reporter import Reporter
from tests import parity


def _ready(_):
    """In each follower, as `parity.prepare` and conftest.py do here."""
    mock.patch("outsize.basis.slab_bytes", return_value=13_000).start()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    gc.freeze()


@contextlib.contextmanager
def started(count):
    with contextlib.closing(Team.spawn(count, 1, Reporter())) as team:
        with team.phase("starting"):
            team.ask(_ready)
        yield team


def assert_split_matches(team, folder, references, parallel, **options):
    """Resident, and streamed with several chunks in a pass; then in batches, with the KV cache spilled."""
    preparation = parity.prepare(folder, team=team, parallel=parallel, **options)
    parity.assert_parity(preparation, references, (parity.RESIDENT, parity.LAYER_MAJOR))
    parity.assert_batches(preparation, references)
