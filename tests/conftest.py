"""What all tests share: the `device` fixture, and Hypothesis's settings."""

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("problems")

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **_COMMON)
# For a hunt, with new examples on each run: pytest --hypothesis-profile thorough
settings.register_profile("thorough", derandomize=False, max_examples=1000, **_COMMON)
settings.load_profile("quick")


def pytest_generate_tests(metafunc):
    """Run a test that takes `device` on "cpu" and "cuda". A `triton` test is never skipped."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "device" not in metafunc.fixturenames or any("device" in mark.args[0] for mark in marks):
        return
    devices = ["cpu"]
    if torch.cuda.is_available():
        devices.append("cuda")
    elif not metafunc.definition.get_closest_marker("triton"):
        devices.append(pytest.param("cuda", marks=pytest.mark.skip(reason="no CUDA device")))
    metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture
def device(request):
    return request.param
