"""`Cuda` on a fake `torch.cuda`: its streams, caps, pinning and choice of card."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from outsize.backend.device import pinning
from outsize.backend.device.cuda import Cuda
from outsize.errors import OutsizeError
from outsize.utils.units import GiB, MiB
from tests.support.fake_cuda import TOTAL_BYTES, FakeCuda, Stream


@pytest.fixture
def fake(monkeypatch):
    return FakeCuda(monkeypatch)


def test_a_fence_follows_the_kernels_whatever_the_callers_stream(fake):
    gpu = Cuda()
    callers_stream = Stream(gpu.torch_device)
    with gpu.computing():
        own_stream = fake.thread.stream
    with torch.cuda.stream(callers_stream):
        assert gpu.fence().stream is callers_stream
        with gpu.computing():
            assert gpu.fence().stream is fake.thread.stream is own_stream
    assert own_stream.waited_for[-1] is callers_stream
    assert callers_stream.waited_for == [own_stream]


def test_the_cap_leaves_room_for_code_that_loads_later(fake):
    gpu = Cuda()
    gpu.limit(4 * GiB, runtime_bytes=gpu.context_bytes + 256 * MiB)
    gpu.limit(4 * GiB, runtime_bytes=0)  # As a draft model does.
    assert fake.fraction * TOTAL_BYTES == 4 * GiB - gpu.context_bytes - 256 * MiB


@pytest.mark.parametrize("closed_first", [0, 1])
def test_each_cap_lasts_as_long_as_its_model(fake, closed_first):
    fake.fraction = 0.9
    models = [Cuda(), Cuda()]
    fractions = [0.25, 0.5]
    for gpu, fraction in zip(models, fractions, strict=True):
        gpu.limit(int(fraction * TOTAL_BYTES) + GiB, runtime_bytes=GiB)
    Cuda().release()  # As planning does.
    assert fake.fraction == 0.5
    models[closed_first].release()
    assert fake.fraction == fractions[1 - closed_first]
    models[1 - closed_first].release()
    assert fake.fraction == 0.9


def test_what_cannot_be_pinned_is_still_copied(fake, monkeypatch):
    monkeypatch.setattr(pinning, "_PIECE_BYTES", 4096)
    fake.pinnable_bytes = 9000
    reporter = mock.Mock()
    gpu = Cuda(reporter)
    arena = torch.randint(256, (5 * 4096,), dtype=torch.uint8)
    gpu.pin(arena, in_pieces=True)
    gpu.pin(torch.empty(4096, dtype=torch.uint8))
    assert sum(fake.pinned.values()) == 8192
    assert not fake.has_pending_error
    reporter.warn.assert_called_once()

    target = torch.zeros(9000, dtype=torch.uint8)
    with mock.patch.object(torch.Tensor, "copy_") as copy:
        gpu.copy(target, arena[1000:10_000])
    assert [len(call.args[0]) for call in copy.call_args_list] == [3096, 4096, 1808]
    gpu.copy(target, arena[1000:10_000])
    assert target.equal(arena[1000:10_000])
    gpu.release()
    assert not fake.pinned


@pytest.mark.parametrize(
    ("readings_gib", "expected_mib"), [((2, 6), 600), ((7, 2), 1112), ((7.75, 7.625), 384)]
)
def test_other_processes_do_not_count_as_our_context(fake, readings_gib, expected_mib):
    fake.free_readings = [int(reading * GiB) for reading in readings_gib]
    gpu = Cuda()
    assert gpu.context_bytes == expected_mib * MiB
    assert gpu.free_bytes <= gpu.total_bytes


def test_the_emptiest_card_is_taken_and_no_thread_starts_another(monkeypatch):
    fake = FakeCuda(monkeypatch, free_bytes=(GiB, 7 * GiB))
    gpu = Cuda()

    def work():
        gpu.copy(torch.empty(4), torch.empty(4))
        with gpu.lane():
            pass
        with gpu.computing():
            return torch.cuda.current_device()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == 1
    assert fake.started_cards == {1}


def test_a_card_that_the_program_has_chosen_is_kept(monkeypatch):
    FakeCuda(monkeypatch, free_bytes=(GiB, 7 * GiB)).is_initialized = True
    assert Cuda().torch_device.index == 0


def test_vram_that_another_process_takes_gives_one_message(fake):
    gpu = Cuda()
    fake.free_readings = [4 * GiB]
    with (
        pytest.raises(OutsizeError, match=r"other programs have taken 3(\.0*)? GiB"),
        gpu.computing(),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory")
