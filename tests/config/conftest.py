import pytest

from tritoncore.config import read_config


@pytest.fixture
def config_file(tmp_path):
    return tmp_path / "config.pbtxt"


@pytest.fixture
def parse(config_file):
    """Writes text or bytes to `config_file` and reads it as a config."""

    def parse(content):
        config_file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(config_file)

    return parse
