"""The CPU kernels with a faulty disk cache, and in a forked process."""

import errno
import multiprocessing
import sys

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from splatkin import SplatkinError
from splatkin.compute.numba_config import njit_serial
from splatkin_dev.samples import make_front_camera, make_toy_avatar


def add_one(value):
    return value + 1


def render_alpha_sum():
    return float(make_toy_avatar(count=50_000).render(make_front_camera(16)).alpha.sum())


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("size_bytes", [0, 40])
@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_truncated_cache_is_rebuilt(cache_directory, suffix, size_bytes):
    njit_serial(add_one)(1)
    [path] = cache_directory.rglob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:size_bytes])
    for expected_hit_count in (0, 1):
        kernel = njit_serial(add_one)
        assert kernel(1) == 2
        assert kernel.stats.cache_hits.total() == expected_hit_count


@pytest.mark.parametrize("method_name", ["_open_for_write", "_save_data"])
def test_kernel_runs_on_full_disk(cache_directory, monkeypatch, method_name):
    monkeypatch.setattr(IndexDataCacheFile, method_name, raise_disk_full)
    assert njit_serial(add_one)(1) == 2


def test_kernel_runs_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", raise_disk_full)
    assert njit_serial(add_one)(1) == 2


@pytest.mark.skipif(sys.platform != "linux" or numba.threading_layer() != "omp", reason="GNU OpenMP only")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_forked_child_raises_instead_of_dying():
    expected = render_alpha_sum()
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(SplatkinError, match="spawn"):
        pool.apply_async(render_alpha_sum).get(timeout=120)
    assert render_alpha_sum() == expected
