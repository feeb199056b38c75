"""Checks that a backend, a repository agent or a batch strategy fits the plugin API."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from typing import TypeAlias

import pluggy

from tritoncore.backend.contexts import Backend, BackendContext, InstanceContext
from tritoncore.backend.hooks import API_VERSION, Instance
from tritoncore.errors import Code, ServingError

InstanceLifetime: TypeAlias = (
    AbstractContextManager[Instance] | AbstractAsyncContextManager[Instance]
)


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


def enter_backend(
    hooks: pluggy.HookRelay, context: BackendContext, stack: ExitStack, what: str
) -> Backend:
    """Leaves it to `stack` to leave the hook."""
    with ExitStack() as entered:
        lifetime = hooks.tritoncore_backend(backend=context)
        traits = Backend() if lifetime is None else entered.enter_context(lifetime)
        if not isinstance(traits, Backend):
            raise ServingError(f"tritoncore_backend of {what} must yield a Backend")
        context.state = traits.state
        stack.push(entered.pop_all())
    return traits


def instance_lifetime(hooks: pluggy.HookRelay, context: InstanceContext) -> InstanceLifetime:
    lifetime: object = hooks.tritoncore_instance(instance=context)
    if not isinstance(lifetime, AbstractContextManager | AbstractAsyncContextManager):
        raise ServingError(
            f"tritoncore_instance of the backend '{context.model.backend.name}' must "
            "return a context manager; put @contextlib.contextmanager under @hookimpl"
        )
    return lifetime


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
