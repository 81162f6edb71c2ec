import gc
import importlib.util
import os

import numba
import pytest
import torch

gc.set_threshold(100_000)  # The same threshold as the command line's.

# Without a GPU, Triton's kernels run in its interpreter. Triton reads this variable on import.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Several multithreaded workers would oversubscribe the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    numba.set_num_threads(1)
    torch.set_num_threads(1)

# The slowest file is first. While it converts the body and compiles kernels, a second worker needs neither.
PATH_PREFIX_ORDER = (
    "tests/pipeline/test_end_to_end.py",
    "tests/metrics/",
    "tests/test_gpu_training.py",
    "tests/splat/",
    "tests/export/",
    "tests/pipeline/test_degradations.py",
    "tests/pipeline/",
    "",
)


def pytest_collection_modifyitems(items):
    """Sort the tests by the first entry of `PATH_PREFIX_ORDER` that their path starts with."""

    def get_rank(item):
        return next(rank for rank, prefix in enumerate(PATH_PREFIX_ORDER) if item.nodeid.startswith(prefix))

    items.sort(key=get_rank)


@pytest.fixture(scope="session")
def body():
    from splatkin.body import load_default_body

    return load_default_body()


@pytest.fixture
def gpu(monkeypatch):
    """The device whose tensors are dispatched to the Triton kernels: CUDA if it is available, otherwise the CPU."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setattr("splatkin.compute.devices.get_backend", lambda _: "gpu")
    return torch.device("cpu")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Runs a test on each backend."""
    return request.getfixturevalue("gpu") if request.param == "gpu" else torch.device("cpu")


@pytest.fixture(scope="session", autouse=True)
def stage_directory(tmp_path_factory):
    """A temporary directory for the stage cache, so that no test resumes from an earlier session."""
    directory = tmp_path_factory.mktemp("stages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("splatkin.io.stage_cache.get_stage_directory", lambda: directory)
        yield directory
