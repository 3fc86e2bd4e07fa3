import os
from dataclasses import replace

import pytest
import torch

from outsize.distributed import rank_info
from outsize.distributed.rank_info import RankInfo, find_rank_info, launcher_bytes, visible_gpus
from outsize.errors import InputError

TORCHRUN = {
    "RANK": "5",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "4",
    "GROUP_RANK": "1",
}
TORCHRUN |= {"MASTER_ADDR": "first", "MASTER_PORT": "1234"}
SLURM = {"SLURM_JOB_ID": "77", "SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_TASKS_PER_NODE": "2(x2),3"}
SLURM |= {
    "SLURM_PROCID": "6",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08,11]",
}


@pytest.fixture
def found(monkeypatch):
    def found(variables, find=find_rank_info):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            return find()

    return found


def test_nothing_launched_us(found):
    assert found({}) is None
    assert found({}, launcher_bytes) == 0
    assert found({"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None
    assert found(SLURM | {"SLURM_STEP_NUM_TASKS": "1"}) is None


def test_torchrun_comes_before_slurm(found):
    assert found(SLURM | TORCHRUN) == RankInfo(5, 8, 1, 4, 1, "first", 1234)


def test_slurm(found):
    expected = RankInfo(6, 7, 2, 3, 2, "gpu07", 15077, launcher_pid=os.getppid())
    assert found(SLURM) == expected
    assert found(SLURM | {"MASTER_ADDR": "a", "MASTER_PORT": "9"}) == replace(
        expected, address="a", port=9
    )
    for nodes, first in [("a,b[1-2]", "a"), ("r[1-2]-n[03,05].ib,c", "r1-n03.ib")]:
        assert found(SLURM | {"SLURM_STEP_NODELIST": nodes}).address == first


@pytest.mark.parametrize(
    ("base", "name", "value"),
    [
        (TORCHRUN, "RANK", "8"),
        (TORCHRUN, "RANK", "-1"),
        (TORCHRUN, "WORLD_SIZE", "two"),
        (TORCHRUN, "LOCAL_RANK", "4"),
        (TORCHRUN, "LOCAL_WORLD_SIZE", ""),
        (TORCHRUN, "MASTER_ADDR", ""),
        (TORCHRUN, "MASTER_PORT", "70000"),
        (SLURM, "SLURM_STEP_TASKS_PER_NODE", "2(x2)"),
        (SLURM, "SLURM_STEP_NODELIST", "gpu[07"),
    ],
)
def test_bad_values_are_named(found, base, name, value):
    with pytest.raises(InputError, match=rf"\b{name} is"):
        found(base | {name: value})


@pytest.mark.parametrize(
    ("chosen", "count"),
    [
        (None, 3),
        ("", 0),
        ("-1", 0),
        ("2, 0", 2),
        ("0,7,1", 1),
        ("1,1", 0),
        ("GPU-b,GPU-a1", 2),
        ("GPU-a", 0),
    ],
)
def test_visible_gpus(found, monkeypatch, chosen, count):
    monkeypatch.setattr(
        "outsize.backend.device.nvml.gpu_uuids", lambda: ["GPU-a1", "GPU-a2", "GPU-b1"]
    )
    monkeypatch.setattr(rank_info, "_torch_has_cuda", lambda: True)
    assert found({} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen}, visible_gpus) == count


def test_gpus_agree_with_torch():
    assert rank_info._torch_has_cuda() == (torch.version.cuda is not None)
    assert visible_gpus() == (torch.cuda.device_count() if torch.version.cuda else 0)
