"""The CPU quota is found wherever the kernel says that the cgroups are mounted."""

import math
import os

import pytest

from fusedloss._core.runtime import _cgroup_cpus

pytestmark = pytest.mark.skipif(os.name != "posix", reason="its paths are Linux's")


def mount(point, kind="cgroup2", options="rw", top="/", optional="shared:9 master:1 "):
    return f"37 36 0:33 {top} {point} rw,relatime {optional}- {kind} none {options}"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "10000"}


def quota_under(root, groups, mounts, files):
    files = {
        "proc/self/cgroup": "\n".join(groups),
        "proc/self/mountinfo": "\n".join(mounts),
        **files,
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(text + "\n"))
    return _cgroup_cpus(root)


THREE_CPUS = {
    "an ancestor's, rounded up": (
        ["0::/a/b"],
        [mount("/sys/fs/cgroup")],
        {
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/cpu.max": "250000 100000",
            "sys/fs/cgroup/cpu.max": "800000 100000",
        },
    ),
    "controllers in another order": (
        ["4:cpuset:/y", "3:cpuacct,cpu:/x", "1:name=systemd:/y"],
        [mount("/sys/fs/cgroup/cpu,cpuacct", "cgroup", "rw,cpuacct,cpu")],
        version_1("sys/fs/cgroup/cpu,cpuacct/x", "30000"),
    ),
    "both versions, and other controllers": (
        ["3:cpuset:/x", "2:cpuacct:/y", "1:cpu:/x", "0::/"],
        [
            mount("/", "ext4", "rw,cpu"),
            mount("/c/unified"),
            mount("/c/set", "cgroup", "rw,cpuset"),
            mount("/c/time", "cgroup", "rw,cpu", optional=""),
        ],
        {
            **version_1("c/time", "-1"),
            **version_1("c/time/x", "30000"),
            **version_1("c/time/y", "10000"),
            **version_1("c/set/x", "10000"),
        },
    ),
    "a container that sees only its own group": (
        ["1:cpu:/docker/abc/job"],
        [mount("/sys/fs/cgroup/cpu", "cgroup", "rw,cpu", top="/docker/abc")],
        {
            **version_1("sys/fs/cgroup/cpu/job", "30000"),
            **version_1("sys/fs/cgroup/cpu/docker", "10000"),
        },
    ),
    "another group is mounted too": (
        ["0::/ab"],
        [mount("/other", top="/a"), mount("/own", top="/ab")],
        {"other/cpu.max": "1 1", "own/cpu.max": "3 1"},
    ),
    "odd characters": (
        ["0::/a b/c:d"],
        [mount("/mnt/\udcff\x1c", "ext4"), mount(r"/my\040-\040groups\134", top=r"/a\040b")],
        {"my - groups\\/c:d/cpu.max": "3 1"},
    ),
}


@pytest.mark.parametrize("case", THREE_CPUS)
def test_the_quota_is_found(case, tmp_path):
    assert quota_under(tmp_path, *THREE_CPUS[case]) == 3


def test_a_group_outside_the_namespace_has_no_visible_quota(tmp_path):
    files = {"c/cpu.max": "1 1", "x/cpu.max": "1 1"}
    assert quota_under(tmp_path, ["0::/../x"], [mount("/c")], files) == math.inf


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert _cgroup_cpus(tmp_path) == math.inf
