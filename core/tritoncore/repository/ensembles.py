"""How ensembles depend on the models of their steps. Loop only."""

from tritoncore.config import check_ensemble
from tritoncore.config.problems import raise_errors
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError, invalid
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.entry import Entry
from tritoncore.repository.locator import Locator
from tritoncore.repository.revision import Revision


async def find_steps(
    catalog: Catalog, locator: Locator, entry: Entry, revision: Revision
) -> list[Entry]:
    """The models that an ensemble's steps name, loaded or not. Its own namespace comes first."""
    steps: list[Entry] = []
    for step in revision.config.ensemble_scheduling.step:
        try:
            found = await locator.locate(step.model_name)
        except ServingError as error:
            # It may have been uploaded.
            found = [each for each in catalog.named(step.model_name) if each.versions]
            if not found:
                advice = error.message + await locator.near_miss(step.model_name)
                raise invalid(f"its step '{step.model_name}' is not available: {advice}") from None
        namespace = step.model_namespace or entry.namespace
        steps += [each for each in found if each.namespace == namespace] or found
    return list(dict.fromkeys(steps))


def check_steps(catalog: Catalog, entry: Entry, revision: Revision) -> bool:
    """Checks an ensemble against the models being served, and says whether it is decoupled."""
    configs: dict[tuple[str, int], ModelConfig] = {}
    for step in revision.config.ensemble_scheduling.step:
        version = str(step.model_version) if step.model_version >= 0 else ""
        try:
            model = catalog.find(step.model_name, version, step.model_namespace or entry.namespace)
        except ServingError as error:
            raise invalid(f"its step '{step.model_name}' is not available: {error}") from None
        configs[step.model_name, step.model_version] = model.config
    problems = check_ensemble(
        revision.config, lambda name, version: configs[name, version], source=revision.config_path
    )
    revision.warn(raise_errors(problems))
    return any(config.model_transaction_policy.decoupled for config in configs.values())


def users_of(catalog: Catalog, entry: Entry) -> list[Entry]:
    return [other for other in catalog if entry in other.steps]


def is_in_use(catalog: Catalog, entry: Entry) -> bool:
    return any(user.versions or user.operations for user in users_of(catalog, entry))


def pinned_versions(catalog: Catalog, entry: Entry) -> set[int]:
    """The versions that some ensemble names, be it serving or still finishing its requests."""
    return {
        step.model_version
        for other in catalog
        for copy in (*other.versions.values(), *other.retiring)
        for step in copy.revision.config.ensemble_scheduling.step
        if step.model_name == entry.name
        and step.model_version >= 0
        and (entry in other.steps or entry.namespace == (step.model_namespace or other.namespace))
    }
