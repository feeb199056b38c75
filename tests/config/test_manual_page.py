import re
from pathlib import Path

import pytest

from tritoncore.config import validate_config
from tritoncore.config.options import ModelOptions, declared_options
from tritoncore.config.rules.fields import NO_EFFECT
from tritoncore_python import MODEL_OPTIONS

SETTINGS = declared_options(ModelOptions) | declared_options(MODEL_OPTIONS)
DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "model-configuration.md").read_text()
DIFFERENCES = (DOCS / "moving-from-triton.md").read_text()


def test_its_examples_are_sound(parse):
    config = parse("".join(re.findall(r"```protobuf\n(.*?)```", PAGE, re.DOTALL)))
    assert config.input
    assert validate_config(config) == []


@pytest.mark.parametrize("name", [*SETTINGS, *NO_EFFECT])
def test_it_lists_every_setting_and_every_field_without_effect(name):
    assert f"{name.removeprefix('sequence_batching.')}`" in (
        PAGE if name in SETTINGS else DIFFERENCES
    )
