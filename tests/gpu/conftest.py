import pytest

from tests.devices.serving import Session
from tritoncore.devices.gpus import inventory
from tritoncore.devices.trials import gpu_problem


@pytest.fixture(scope="module", autouse=True)
def gpus():
    return inventory().gpus or pytest.skip(inventory().describe("; "))


@pytest.fixture(scope="module")
def needs(gpus):
    """needs(*modules) skips unless each is installed and, if it is a backend, can use the GPU."""

    def check(*modules):
        for name in modules:
            module = pytest.importorskip(name, reason=f"{name} is not installed")
            if problem := gpu_problem(vars(module).get("GPU_TRIAL", ""), gpus[0]):
                pytest.skip(problem)

    return check


@pytest.fixture(params=[False, True], ids=["one card", "two cards"])
def second_gpu(request, gpus):
    if request.param and len(gpus) == 1:
        pytest.skip("there is only one GPU")
    return int(request.param)


@pytest.fixture(scope="module")
def server(gpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    cache = f"--backend-config=tensorrt,plan-cache-directory={folder / 'plans'}"
    with Session(folder, None, cache, "--allow-client-shm=true") as session:
        yield session
