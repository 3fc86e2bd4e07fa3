"""Finding the machine that --hardware names."""

import json

import pytest

from outsize.errors import InputError
from outsize.planner.catalog.machines import find_machine, gpu_names
from outsize.utils.units import GiB

_CPU = {
    "name": "CPU",
    "total_bytes": 64 * GiB,
    "free_bytes": 60 * GiB,
    "flop_rate": 1e11,
    "memory_rate": 2e10,
    "feed_rate": 1e10,
}
_REPORT = {
    "format": 1,
    "cpu": _CPU,
    "gpu": None,
    "threads": 8,
    "kernels": "avx2",
    "disk_rate": 1e9,
}


@pytest.mark.parametrize(
    ("name", "hosts", "gpus", "gpu_name"),
    [
        ("4xt4", 1, 4, "t4"),
        ("4 x Tesla T4", 1, 4, "t4"),
        ("2x8xh100", 2, 8, "h100"),
        ("16xH100", 2, 8, "h100"),
        ("A100 80GB", 1, 1, "a100-80gb"),
        ("NVIDIA A100-SXM4-40GB", 1, 1, "a100-40gb"),
        ("a100-40g", 1, 1, "a100-40gb"),
        ("NVIDIA GeForce RTX 4090", 1, 1, "rtx-4090"),
        ("ml.g5.12xlarge", 1, 4, "a10g"),
        ("2xp5.48xlarge", 2, 8, "h100"),
        ("GH200", 1, 1, "gh200"),
    ],
)
def test_names_are_forgiving(name, hosts, gpus, gpu_name):
    machine = find_machine(name)
    assert (machine.hosts, len(machine.cards), machine.cards[0].name) == (hosts, gpus, gpu_name)


def test_each_gpu_is_found_by_its_own_name():
    assert [find_machine(name).name for name in gpu_names()] == gpu_names()


def test_an_instance_has_its_own_ram_and_a_bare_gpu_the_budget():
    assert find_machine("g5.12xlarge", "8GiB").hardware.cpu.total_bytes == 192 * GiB
    assert find_machine("4xt4", "8GiB").hardware.cpu.total_bytes == 8 * GiB
    assert find_machine("4xt4").ram_is_assumed


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("g5.13xlarge", "nearest are g5.12xlarge"),
        ("0xt4", "must have 1 to"),
        ("", "not known"),
        ("no.json", "Cannot read"),
    ],
)
def test_unknown_hardware_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        find_machine(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_gives_its_own_figures(tmp_path, encoding):
    path = tmp_path / "box.json"
    path.write_text(json.dumps(_REPORT), encoding)
    machine = find_machine(path)
    assert machine.hardware.cpu.free_bytes == 60 * GiB
    assert machine.hardware.disk_rate == 1e9
    assert machine.cards == ()
    assert machine.is_measured


@pytest.mark.parametrize(
    "changes", [{"format": 2}, {"disk_rate": 0}, {"cpu": []}, {"threads": "many"}]
)
def test_a_wrong_report_is_named(tmp_path, changes):
    path = tmp_path / "box.json"
    path.write_text(json.dumps(_REPORT | changes))
    with pytest.raises(InputError, match=r"box\.json"):
        find_machine(path)
