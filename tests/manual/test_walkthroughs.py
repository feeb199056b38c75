"""Runs the commands and code that the README and the manual show."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.process import free_ports, is_healthy
from tests.support.waiting import TIMEOUT, wait_until

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def shell(script, folder=ROOT, **variables):
    environment = {**os.environ, "PATH": PATH, **variables}
    command = ["bash", "-e", "-c", script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def serving(command, folder=ROOT, **variables):
    """Runs the command on free ports, and yields what moves a client's command to them."""
    http, grpc, metrics = free_ports(3)
    ports = f"--http-port {http} --grpc-port {grpc} --metrics-port {metrics}"
    environment = {**os.environ, "PATH": PATH, **variables}
    script = f"exec {command.strip()} {ports}"
    with subprocess.Popen(["bash", "-c", script], cwd=folder, env=environment) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_healthy(f"127.0.0.1:{http}"))
            yield lambda text: text.replace(":8000", f":{http}").replace(":8001", f":{grpc}")
        finally:
            server.terminate()
    assert server.wait(TIMEOUT) == 0


@pytest.mark.skipif(not (ROOT / ".venv/bin/tritoncore").exists(), reason="it would install anew")
def test_the_readmes_quick_start():
    commands, curl = blocks("README.md", "sh")[:2]
    serve, check = (line.partition("#")[0] for line in commands.splitlines())
    assert check.strip() in (ROOT / ".ci/run").read_text()
    with serving(serve) as moved:
        (output,) = json.loads(shell(moved(curl)))["outputs"]
    assert output["data"] == pytest.approx([0.09, 0.245, 0.665], abs=1e-3)


def test_the_tutorial_ends_with_a_served_model(tmp_path):
    page, folder = "docs/writing-a-backend.md", tmp_path / "empty"
    folder.mkdir()
    for name, text in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", (ROOT / page).read_text(), re.S):
        assert text == (ROOT / "examples/sklearn-backend" / name).read_text()
        (folder / name).write_text(text)
    install, serve, curl, test = blocks(page, "sh")
    # Into a folder of its own, so that the test leaves its environment as it found it.
    site = str(tmp_path / "site")
    variables = {"PYTHONPATH": site}
    shell(
        install.replace("pip install", 'pip install --no-deps --target "$PYTHONPATH"'),
        folder,
        **variables,
    )
    with serving(serve, folder, **variables) as moved:
        outputs = json.loads(shell(moved(curl)))["outputs"]
    assert {each["name"]: each["data"] for each in outputs}["predict"] == ["setosa"]
    assert "7 passed" in shell(test.splitlines()[-1], folder, **variables)


@pytest.mark.parametrize(
    "code", blocks("docs/embedding.md", "python"), ids=["sync", "asyncio", "mounted"]
)
def test_the_embedding_examples_print_what_they_say(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines() == re.findall(r"# (.*)", code), done.stderr


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists():
                broken.append((page.name, path))
            elif anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                if anchor not in [
                    re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
                ]:
                    broken.append((page.name, f"{path}#{anchor}"))
    assert broken == []


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheels", "git"])
def test_it_installs_outside_the_checkout_and_serves(tmp_path, source):
    if source == "wheels":
        for project in (".", "plugins/onnx", "plugins/python"):
            shell(f'python -m build --outdir "$OUT" {project}', OUT=str(tmp_path))
        packages = "*.whl"
    else:
        url = f"git+{ROOT.as_uri()}"
        packages = f'{url} "{url}#subdirectory=plugins/onnx" "{url}#subdirectory=plugins/python"'
    shell(f"python -m venv env && env/bin/pip install {packages}", tmp_path)
    addresses = " ".join(f"--{name}-address 127.0.0.1" for name in ("http", "grpc", "metrics"))
    serve = f"env/bin/tritoncore serve --model-repository {ROOT}/examples/quickstart {addresses}"
    with serving(serve, tmp_path) as moved:
        assert "probabilities" in shell(moved(blocks("README.md", "sh")[1]))
