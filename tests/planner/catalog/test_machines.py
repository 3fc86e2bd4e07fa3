"""Finding the machine that --hardware names."""

import json

import pytest

from outsize.errors import InputError
from outsize.planner.catalog.machines import find_machine, find_machines, gpu_names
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


@pytest.mark.parametrize(
    ("name", "gpu_name", "gigabytes"),
    [
        ("RTX 5070 Ti", "rtx-5070-ti", 16),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", "rtx-5090-laptop", 24),
        ("4090 mobile", "rtx-4090-laptop", 16),
        ("RTX 4070", "rtx-4070", 12),
        ("rtx4070ti super", "rtx-4070-ti-super", 16),
        ("RTX 4060 Ti 16GB", "rtx-4060-ti-16gb", 16),
        ("RTX 4090 48GB", "rtx-4090-48gb", 48),
        ("NVIDIA H100 NVL", "h100-nvl", 94),
        ("NVIDIA H100 80GB HBM3", "h100", 80),
        ("H100 PCIe 80GB", "h100-pcie", 80),
        ("NVIDIA GH200 480GB", "gh200", 96),
        ("NVIDIA B200", "b200", 180),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000", 96),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada", 48),
        ("AMD Radeon RX 7900 XTX", "rx-7900-xtx", 24),
        ("9070 XT", "rx-9070-xt", 16),
        ("AMD Instinct MI300X", "mi300x", 192),
        ("vram=20GB, bandwidth=0.9TB/s", "vram=20gb, bandwidth=0.9tb/s", 20),
    ],
)
def test_current_cards_have_their_own_memory(name, gpu_name, gigabytes):
    machine = find_machine(name)
    [card] = (machine.with_other_gpus or machine).cards
    assert card.name == gpu_name
    assert card.total_bytes == pytest.approx(gigabytes * GiB, rel=0.05)
    assert bool(machine.cards) != gpu_name.startswith(("rx", "mi"))


@pytest.mark.parametrize(
    ("name", "ram", "gigabytes"),
    [
        ("Strix Halo", None, 128),
        ("AMD RYZEN AI MAX+ 395 w/ Radeon 8060S", None, 128),
        ("Apple M3 Max", "64GiB", 64),
        ("MacBook Pro M4 Max 128GB", None, 128),
        ("Mac Studio (M3 Ultra, 512 GB)", None, 512),
        ("NVIDIA GB10", None, 120),
        ("DGX Spark", "40GiB", 120),
        ("unified=64GB,bandwidth=200GB/s", None, 64),
    ],
)
def test_a_shared_memory_is_counted_once(name, ram, gigabytes):
    [machine] = find_machines([name], ram)
    assert machine.unified_bytes == pytest.approx(gigabytes * GiB, rel=0.04)
    for view in (machine, machine.with_other_gpus or machine):
        vram_bytes = sum(card.total_bytes for card in view.cards)
        assert view.hardware.cpu.total_bytes + vram_bytes == machine.unified_bytes
    assert bool(machine.cards) == (machine.name == "dgx-spark")


def test_a_machine_with_no_gpu():
    assert find_machine("cpu", "12GiB").hardware.cpu.total_bytes == 12 * GiB
    machine = find_machine("ram=256GB,bandwidth=400GB/s,cores=32")
    assert (machine.cards, machine.hardware.gpu, machine.hardware.threads) == ((), None, 32)
    assert machine.hardware.cpu.memory_rate == 0.8 * 400e9


def test_a_list_of_machines():
    machines = find_machines(["t4, l4", "vram=8GB,bandwidth=200", "RTX 4060 Ti, 16 GB"])
    assert [len(machine.cards) for machine in machines] == [1] * 4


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
        ("mac", "nearest are m4, m4-pro"),
        ("vram=24GB", "needs its memory's speed"),
        ("vram=0GB,bandwidth=1TB/s", "cannot use 'vram=0gb'"),
        ("colour=3", "any of vram"),
        ("unified=8GB,ram=8GB,bandwidth=9", "cannot have another"),
        ("m4 0GB", "more than 0"),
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
