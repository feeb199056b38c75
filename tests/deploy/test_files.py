"""What can be checked of deploy/ with no other program."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cli.parsing import settings_from

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["Dockerfile.cpu", "Dockerfile.gpu"])
def test_image_copies_what_exists_and_runs_a_valid_command_as_a_user(name):
    text = (ROOT / "deploy" / name).read_text()
    copies = re.findall(r"^COPY (?!--from)(.*)", text, re.MULTILINE)
    sources = [source for line in copies for source in shlex.split(line)[:-1]]
    assert "pyproject.toml" in sources
    assert [source for source in sources if not (ROOT / source).exists()] == []
    command, *flags = json.loads(re.search(r"^CMD (.*)", text, re.MULTILINE)[1])
    assert (command, settings_from(*flags).model_repository) == ("serve", ["/models"])
    assert int(re.search(r"^USER (\d+)", text, re.MULTILINE)[1]) > 0


def test_kserve_runtime_stops_within_the_default_grace_period():
    runtime = yaml.safe_load((ROOT / "deploy/kserve-runtime.yaml").read_text())
    command, *flags = runtime["spec"]["containers"][0]["args"]
    settings = settings_from(*flags)
    assert (command, settings.model_repository) == ("serve", ["/mnt/models"])
    assert 0 < settings.exit_delay_secs < settings.exit_timeout_secs < 30


@pytest.mark.parametrize("command", ["serve", "tritonserver", str(ROOT / "deploy/tritonserver")])
def test_entry_point_takes_the_arguments_of_either_image(command, tmp_path):
    # As KServe's stock runtime for Triton gives them.
    flags = ["--model-store=/mnt/my models", "--grpc-port=9000", "--allow-grpc=true"]
    (tmp_path / "tritoncore").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "tritoncore").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{ROOT / 'deploy'}"}
    given = subprocess.check_output(["entrypoint", command, *flags], env=env, text=True)
    assert given.splitlines() == ["serve", *flags]
    assert settings_from(*flags).model_repository == ["/mnt/my models"]
