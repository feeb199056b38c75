"""Repository agents: plugins that check or transform a model's files before it loads.

An agent is a module named by an entry point in the group `tritoncore.repository_agents`. Like a
backend it sets `API_VERSION`, and marks its hook with `tritoncore.backend.hookimpl`.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Protocol

from tritoncore.backend.fitting import hooks_of
from tritoncore.backend.hooks import hookspec
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError, as_serving_error, invalid
from tritoncore.plugins import Plugins

_AGENTS = Plugins("tritoncore.repository_agents", "repository agent")


class AgentHooks(Protocol):
    @hookspec(firstresult=True)
    def tritoncore_repository_agent(
        self, directory: Path, parameters: Mapping[str, str]
    ) -> AbstractContextManager[Path | None]:
        """Entered on a loading thread; left once nothing that was loaded from it remains.

        It raises to refuse the model, and may yield another folder to load it from.
        """


def run_agents(config: ModelConfig, folder: Path, stack: ExitStack) -> Path:
    """Enters the config's agents in order, each on the folder that the last one gave."""
    for agent in config.model_repository_agents.agents:
        what = _AGENTS.describe(agent.name)
        if (plugin := _AGENTS.load(agent.name)) is None:
            names = ", ".join(_AGENTS.names())
            raise invalid(f"{what} is not installed; the installed agents are: {names}")
        hooks = hooks_of(plugin, AgentHooks, "tritoncore_repository_agent", what)
        try:
            lifetime = hooks.tritoncore_repository_agent(
                directory=folder, parameters=dict(agent.parameters)
            )
            folder = Path(stack.enter_context(lifetime) or folder)
        except Exception as error:
            cause = as_serving_error(error)
            raise ServingError(f"{what} refused it: {cause.message}", cause.code) from error
    return folder
