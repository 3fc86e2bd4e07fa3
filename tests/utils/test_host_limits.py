from outsize.utils import host_limits
from outsize.utils.units import MiB


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_the_lowest_ancestor_limits_a_version_2_group(tmp_path):
    stat = f"anon 1\nactive_file {10 * MiB}\ninactive_file {20 * MiB}"
    files = {
        "proc/self/cgroup": "0::/pod/job",
        "sys/fs/cgroup/pod/job/memory.max": "max",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 200 * MiB,
        "sys/fs/cgroup/pod/memory.current": 80 * MiB,
        "sys/fs/cgroup/pod/memory.stat": stat,
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    }
    assert host_limits.ram_total_and_available(write(tmp_path, files)) == (200 * MiB, 150 * MiB)
    assert host_limits.core_quota(tmp_path) == 2


def test_a_version_1_container_sees_its_group_at_the_root(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MiB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 40 * MiB,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {5 * MiB}",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    assert host_limits.ram_total_and_available(write(tmp_path, files)) == (100 * MiB, 65 * MiB)
    assert host_limits.core_quota(tmp_path) is None


def test_a_version_1_limit_on_an_unseen_parent_counts(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/pod/job",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 40 * MiB,
        "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {100 * MiB}",
    }
    assert host_limits.ram_total_and_available(write(tmp_path, files)) == (100 * MiB, 60 * MiB)
