"""The available memory includes the limits of the process and of its container."""

import sys

import psutil
import pytest

from splatkin.compute import memory
from splatkin.errors import SplatkinError
from splatkin.io.read import wrap_read_errors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux limits")


def test_address_space_limit_reduces_available_memory(monkeypatch):
    limit_bytes = psutil.Process().memory_info().vms + 10**8
    limits = {psutil.RLIMIT_AS: limit_bytes, psutil.RLIMIT_DATA: psutil.RLIM_INFINITY}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, resource: (limits[resource], psutil.RLIM_INFINITY))
    assert memory.measure_available_bytes() == pytest.approx(10**8, rel=0.1)


@pytest.mark.parametrize(
    ("membership", "limit_name"),
    [("0::/job/step", "job/memory.max"), ("5:cpu:/job\n4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_limit_of_ancestor_cgroup_reduces_available_memory(tmp_path, monkeypatch, membership, limit_name):
    usage = psutil.Process().memory_info()
    files = {"cgroup": membership, "job/step/memory.max": "max", limit_name: usage.rss - usage.shared + 10**8}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.measure_available_bytes() == pytest.approx(10**8, rel=0.1)


def test_failed_allocation_in_reader_is_not_reported_as_corruption(tmp_path):
    import torch

    with pytest.raises(SplatkinError, match="not enough memory"), wrap_read_errors(tmp_path, "a motion"):
        torch.ones(2**58)
