"""Models' names on the Hugging Face hub, and fetching their files into its cache."""

import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritoncore.backend import Code, ServingError

POINTER_FILE = "model.json"
DESCRIPTIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
"""All that a model needs but its weights."""
# Repositories often hold their model again, for other runtimes.
_OTHER_FORMS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*"]
_NAME = re.compile(r"(?!.*(?:--|\.\.))(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REPORT_SECS = 3


def is_hub_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def served_name(hub_name: str) -> str:
    """A served model's name has no slash. No name on the hub has two hyphens together."""
    return hub_name.replace("/", "--")


def download(name: str, revision: str, patterns: Sequence[str], logger: logging.Logger) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=_OTHER_FORMS,
            tqdm_class=_progress_in(logger, name),
        )
    except errors.GatedRepoError:
        problem = "it is gated; accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"it has no revision '{revision}'"
    except errors.RepositoryNotFoundError:
        problem = "the hub has no such model; if it is private, set HF_TOKEN"
    except (errors.HfHubHTTPError, OSError) as error:
        raise ServingError(f"cannot download '{name}': {error}", Code.UNAVAILABLE) from None
    else:
        return Path(folder)
    raise ServingError(f"cannot download '{name}': {problem}", Code.NOT_FOUND)


def _progress_in(logger: logging.Logger, name: str) -> Any:
    """Lines in the log take the place of the library's bars, which need a terminal."""
    from tqdm import tqdm

    next_report = time.monotonic() + _REPORT_SECS

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"disable": False, "leave": False})

        def display(self, *_: object, **__: object) -> None:
            nonlocal next_report
            if self.unit == "B" and self.n > 1e6 and time.monotonic() > next_report:
                next_report = time.monotonic() + _REPORT_SECS
                logger.info("Downloading %s: %d of %d MB", name, self.n / 1e6, self.total / 1e6)

    return Progress
