"""EXECUTION_ENV_PATH, with real interpreters."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import venv
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import numbers, refused
from tests.support.repository import parameter
from tritoncore_python.environments import Environments

CACHE = Path(__file__).parents[2] / ".cache" / "environments"


def uses(path):
    return parameter("EXECUTION_ENV_PATH", path)


async def execute(self, requests):
    """Exercises each part of the worker that could differ between versions."""
    import importlib.util

    import c_python_backend_utils

    assert c_python_backend_utils.Tensor is pb.Tensor
    tensor = pb.Tensor.from_dlpack("Y", requests[0].inputs()[0].to_dlpack())
    assert np.shares_memory(np.from_dlpack(tensor), tensor.as_numpy())
    assert (await kit.call("absent", 1).async_exec()).has_error()
    facts = {
        "python": "{}.{}".format(*sys.version_info),
        "numpy": np.__version__,
        "prefix": sys.prefix,
        "sees_server": importlib.util.find_spec("uvicorn") is not None,
        "activated": os.environ.get("ACTIVATED", ""),
    }
    return [pb.InferenceResponse([tensor], parameters=facts)]


def facts_of(model):
    sent = np.arange(50_000)
    response = model.infer({"X": sent})
    np.testing.assert_array_equal(response.outputs["Y"], sent)
    assert model.infer(numbers(1, 2)).outputs["Y"].tolist() == [1, 2]
    return response.parameters


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for python in filter(None, found):
        if subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"Python {version} is neither on PATH nor in pyenv")


def cached(name, *steps):
    """Runs the steps once; "{}" in them is the environment's folder."""
    folder = CACHE / name
    if not (folder / "finished").exists():
        shutil.rmtree(folder, ignore_errors=True)
        for step in steps:
            command = [str(word).format(folder) for word in step]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"the environment cannot be made here: {done.stderr[-300:]}")
        (folder / "finished").touch()
    return folder


@pytest.mark.parametrize(
    ("python", "numpy"), [("3.9", "1"), pytest.param("3.13", "2", marks=pytest.mark.slow)]
)
def test_another_interpreter_runs_a_model_without_the_servers_packages(
    lab, monkeypatch, python, numpy
):
    folder = cached(
        f"python{python}-numpy{numpy}",
        [find_python(python), "-m", "venv", "{}"],
        ["{}/bin/python", "-m", "pip", "install", "-q", f"numpy=={numpy}.*"],
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(np.__file__).parents[1]))
    facts = facts_of(lab.load(execute, uses(folder)))
    assert (facts["python"], facts["numpy"][0], facts["sees_server"]) == (python, numpy, False)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_conda_folder_and_its_conda_pack_archive(lab):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    packages = ["python=3.10", "numpy=1.26", "nomkl", "conda-pack"]
    folder = cached(
        "conda",
        ["micromamba", "create", "-qy", "-p", "{}", "-c", "conda-forge", *packages],
        ["{}/bin/conda-pack", "-q", "-p", "{}", "-o", "{}.tar.gz", "--force", "--compress-level=1"],
    )
    unpacked, packed = (facts_of(lab.load(execute, uses(p))) for p in (folder, f"{folder}.tar.gz"))
    assert unpacked["python"] == packed["python"] == "3.10"
    assert unpacked["prefix"] == str(folder) != packed["prefix"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_pytorch_shares_tensors_both_ways_by_dlpack(lab):
    def execute(self, requests):
        import torch

        given = requests[0].inputs()[0]
        shared = torch.from_dlpack(given)
        assert shared.data_ptr() == given.as_numpy().ctypes.data
        assert torch.equal(torch.utils.dlpack.from_dlpack(given.to_dlpack()), shared)
        for dtype in (torch.bool, torch.uint8, torch.float16, torch.bfloat16, torch.float64):
            for value in (shared.to(dtype), shared[0].to(dtype), shared[:0].to(dtype)):
                for source in (value, torch.utils.dlpack.to_dlpack(value)):
                    back = torch.from_dlpack(pb.Tensor.from_dlpack("T", source))
                    assert back.dtype == dtype and torch.equal(back, value)
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", (shared * 2)[::2])])]

    folder = cached(
        "torch",
        [sys.executable, "-m", "venv", "{}"],
        ["{}/bin/python", "-m", "pip", "install", "-q", "numpy", "torch==2.13.0"],
    )
    model = lab.load(execute, uses(folder))
    for size in (4, 50_000):
        assert model(*range(size)) == list(range(0, 2 * size, 4))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A tiny environment, laid out as conda-pack does, that borrows this one's NumPy."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(np.__file__).parents[1]))
    (folder / "etc/conda/activate.d").mkdir(parents=True)
    (folder / "etc/conda/activate.d/mark.sh").write_text("export ACTIVATED=yes")
    (folder / "bin/conda-unpack").write_text(
        "import sys; open(sys.prefix + '/moved', 'a').write('x')"
    )
    return Path(shutil.make_archive(str(folder), "gztar", folder))


def test_an_archive_is_unpacked_relocated_and_activated_once(lab, archive):
    first, second = (facts_of(lab.load(execute, uses(archive))) for _ in range(2))
    assert first == second
    assert first["activated"] == "yes"
    assert Path(first["prefix"], "moved").read_text() == "x"


def test_models_may_share_an_archive_that_lies_beside_them(archive):
    setting = f"$$TRITON_MODEL_DIRECTORY/../{archive.name}"
    with (
        closing(Environments()) as shared,
        shared.use(setting, archive.parent / "m") as environment,
    ):
        assert (environment.prefix / "moved").exists()


def test_the_copy_of_a_killed_server_goes_and_that_of_a_live_one_stays(
    archive, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    abandoned = tmp_path / "tritoncore-env-abandoned"
    (abandoned / "bin").mkdir(parents=True)
    (tmp_path / "kept/bin").mkdir(parents=True)
    (tmp_path / "tritoncore-env-link").symlink_to(tmp_path / "kept")
    with (
        closing(Environments()) as one,
        closing(Environments()) as other,
        one.use(str(archive), tmp_path) as live,
        other.use(str(archive), tmp_path),
    ):
        assert (live.prefix / "moved").exists()
    assert not abandoned.exists()
    assert (tmp_path / "kept/bin").exists()


def test_unpacked_copies_go_when_outdated_and_at_the_end(archive, tmp_path):
    copy = shutil.copy(archive, tmp_path / "env.tar.gz")
    environments = Environments()
    with environments.use("$$TRITON_MODEL_DIRECTORY/env.tar.gz", tmp_path) as old:
        os.utime(copy, (0, 0))
        with environments.use(str(copy), tmp_path) as new:
            assert old.prefix != new.prefix
        assert old.prefix.exists()
    assert (old.prefix.exists(), new.prefix.exists()) == (False, True)
    environments.close()
    assert not new.prefix.exists()


@pytest.mark.parametrize("trick", ["parent", "symlink", "hardlink"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, monkeypatch, trick):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    victim = tmp_path / "victim"
    victim.write_text("safe")
    name = {"parent": "../victim", "symlink": "door/victim", "hardlink": "door"}[trick]
    with tarfile.open(tmp_path / "env.tar", "w") as tar:
        if trick != "parent":
            link = tarfile.TarInfo("door")
            link.type = tarfile.SYMTYPE if trick == "symlink" else tarfile.LNKTYPE
            link.linkname = str(tmp_path if trick == "symlink" else victim)
            tar.addfile(link)
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with refused("cannot be unpacked"), Environments().use(str(tmp_path / "env.tar"), tmp_path):
        pass
    assert victim.read_text() == "safe"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["env.tar", "victim"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("$$TRITON_MODEL_DIRECTORY/absent", "does not exist"),
        ("$$TRITON_MODEL_DIRECTORY/1", "no bin/python"),
        ("$$TRITON_MODEL_DIRECTORY/config.pbtxt", "cannot be unpacked"),
    ],
)
def test_a_bad_path_fails_the_load(lab, path, words):
    with refused("EXECUTION_ENV_PATH", words):
        lab.load(execute, uses(path))


def test_an_environment_without_numpy_says_so(lab, tmp_path):
    venv.create(tmp_path, symlinks=True)
    with refused("No module named 'numpy'"):
        lab.load(execute, uses(tmp_path))


def test_an_archive_that_has_no_real_path_is_used(lab, archive, tmp_path):
    """As in another container's /proc/PID/root."""
    hidden = Path(shutil.copy(archive, tmp_path / "hidden"))
    with hidden.open("rb") as file:
        hidden.unlink()
        (link := tmp_path / "env.tar.gz").symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        assert "tritoncore-env-" in facts_of(lab.load(execute, uses(link)))["prefix"]
