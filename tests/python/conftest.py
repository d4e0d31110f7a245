import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import sparsetile as st

# Or JAX would take most of the card's memory from PyTorch and CuPy.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Eight ranks that replay graphs on one card each need a hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def why_no_gpu():
    if reason := st.info()["cuda"]["reason"]:
        return reason
    return None if torch.cuda.is_available() else "PyTorch sees no CUDA card"


@pytest.fixture(autouse=True)
def _gpu_tests_need_a_card(request):
    if request.node.get_closest_marker("gpu") and (why := request.getfixturevalue("why_no_gpu")):
        stop = pytest.fail if os.environ.get("SPARSETILE_REQUIRE_GPU") == "1" else pytest.skip
        stop(why)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def restored_threads():
    yield
    st.set_threads(0)
