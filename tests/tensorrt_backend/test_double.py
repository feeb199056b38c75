"""The double really is held to the bindings; test_serving.py has each of its calls checked."""

import pytest

from tests.tensorrt_backend.plans import VERSIONS, driver_with_tensorrt

SCRIPT = """
import tensorrt, tensorrt_bindings
from signatures import like

def refuses(action):
    try:
        action()
    except AssertionError:
        return True

def declare(**members):
    return like(tensorrt_bindings)(type("ICudaEngine", (), members))()

engine = declare(get_tensor_profile_values=lambda self, *arguments: "called")
assert engine.get_tensor_profile_values(0, "X") == "called"
assert refuses(lambda: engine.get_tensor_profile_values("X", 0))
assert refuses(lambda: engine.get_tensor_profile_values(0))
assert refuses(lambda: declare(get_binding_shape=lambda self, index: None))
assert refuses(lambda: declare(get_tensor_name=3))
assert refuses(lambda: setattr(engine, "max_batch_size", 1))

manual = tensorrt.IOutputAllocator.__doc__
assert "reallocate_output_async(self, tensor_name, memory, size, alignment, stream)" in manual
assert "notify_shape(self, tensor_name, shape)" in manual
assert "(logger: " in tensorrt_bindings.init_libnvinfer_plugins.__doc__
print(tensorrt.__version__)
"""


@pytest.mark.parametrize("major", VERSIONS)
def test_wrong_names_and_arguments_are_caught(tmp_path, major):
    assert driver_with_tensorrt(tmp_path, major).python("-c", SCRIPT).strip() == VERSIONS[major]
