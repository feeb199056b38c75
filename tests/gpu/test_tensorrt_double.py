"""The TensorRT backend's streams, graphs and copies on a real card, under the double's kernels."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.tensorrt_backend.flow_cases import *  # noqa: F403
from tests.tensorrt_backend.plans import TensorRtSession, double_variables, plan

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def server(needs, tmp_path_factory):
    needs("tritoncore_tensorrt")
    folder = tmp_path_factory.mktemp("double")
    with TensorRtSession(folder, SimpleNamespace(env=double_variables(folder))) as session:
        yield session


def test_an_illegal_access_costs_only_its_host(server):
    name = server.load_plan(plan("positives", shape=(-1,)))
    with server.refused("CUDA_ERROR_ILLEGAL_ADDRESS"):
        server.infer(name, X=np.float32([666]))
    assert server.infer(name, X=np.float32([2]))["Y"].tolist() == [2]
