"""The script that the server starts.

It imports the worker's packages by their location. The folder that holds them is usually the
server's site-packages, which must not get on the path of another interpreter.
"""

import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def _import_package(name: str, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    if spec is None or spec.loader is None:
        raise ImportError(f"{name} is not in {folder}")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


# `multiprocessing` runs this file under the second name in each process that a model spawns.
if __name__ in ("__main__", "__mp_main__"):
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("a model needs Python 3.9 or later, not " + sys.version.split()[0])
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
    _import_package("tritoncore.ipc.portable", Path(os.environ["TRITONCORE_PORTABLE_IPC"]))
    # Left to a `from ... import`, each would have its top package imported, which may be absent.
    for name in ("wire", "strings", "lifetime"):
        importlib.import_module(f"tritoncore.ipc.portable.{name}")
    for name in ("triton_python_backend_utils", "c_python_backend_utils", "tritoncore_worker"):
        _import_package(name, _HERE.parent / name)

if __name__ == "__main__":
    from tritoncore_worker.main import main

    main()
