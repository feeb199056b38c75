"""Checks that a backend, a repository agent or a batch strategy fits the plugin API."""

import pluggy

from tritoncore.backend import API_VERSION
from tritoncore.errors import Code, ServingError


def hooks_of(plugin: object, spec: type, required: str, what: str) -> pluggy.HookRelay:
    """Gives the plugin a manager of its own, so that its faults touch no other."""
    _check_api_version(plugin, what)
    manager = pluggy.PluginManager("tritoncore")
    manager.add_hookspecs(spec)
    try:
        manager.register(plugin, what)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise ServingError(f"{what} does not fit the plugin API: {error}") from None
    if not getattr(manager.hook, required).get_hookimpls():
        raise ServingError(
            f"{what} has no hook {required}; define that function, and mark it with "
            "@tritoncore.backend.hookimpl"
        )
    return manager.hook


def _check_api_version(plugin: object, what: str) -> None:
    version = getattr(plugin, "API_VERSION", None)
    if version is None:
        raise ServingError(
            f"{what} does not say which plugin API it was written for; "
            f"add `API_VERSION = {API_VERSION}` to its module",
            Code.UNSUPPORTED,
        )
    if version != API_VERSION:
        raise ServingError(
            f"{what} was written for version {version!r} of the plugin API, but this server has "
            f"version {API_VERSION}; install a release of it that matches",
            Code.UNSUPPORTED,
        )
