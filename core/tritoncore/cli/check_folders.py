"""`tritoncore check` for folders: the steps of a load, short of opening any instance."""

import asyncio
import os
from contextlib import ExitStack, closing
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from tritoncore.backend.placement import place
from tritoncore.cli.check_config import Checked
from tritoncore.cli.check_files import check_model_file, check_named_files
from tritoncore.config import (
    ModelConfig,
    Severity,
    apply_defaults,
    check_ensemble,
    read_config,
    resolve_backend,
    validate_config,
)
from tritoncore.config.defaults import is_ensemble
from tritoncore.config.problems import suggest
from tritoncore.devices.gpus import inventory
from tritoncore.engine import Engine
from tritoncore.repository import folders, oddities, warmup
from tritoncore.repository.agents import run_agents
from tritoncore.repository.backends import Backends, OpenBackend
from tritoncore.repository.initial_state import read_initial_state
from tritoncore.settings import Settings


def check_folders(paths: list[Path], settings: Settings, *, open_models: bool) -> list[Checked]:
    """Each path is a repository or one model's folder."""

    async def check() -> list[Checked]:
        # Backends are given an engine's services, though this one never loads a model.
        with closing(Backends(Engine(settings), settings, {}, use_hosts=False)) as backends:
            checker = _Checker(backends, settings, open_models)
            return await asyncio.to_thread(checker.check_all, paths)

    return asyncio.run(check())


def _is_model_folder(path: Path) -> bool:
    # A model may itself be named by a number.
    numbered = [path / str(number) for number in folders.version_numbers(path)]
    return (path / folders.CONFIG_FILE).is_file() or not all(map(_is_numbered_model, numbered))


def _is_numbered_model(folder: Path) -> bool:
    """A config alone may be one that was put in a version's folder by mistake."""
    if folders.version_numbers(folder):
        return True
    return [path.name for path in folder.iterdir()] == [folders.CONFIG_FILE]


class _Checker:
    def __init__(self, backends: Backends, settings: Settings, open_models: bool) -> None:
        self._backends = backends
        self._settings = settings
        self._open_models = open_models
        self._versions: dict[Checked, dict[int, ModelConfig]] = {}
        self._steps: dict[Checked, list[Checked]] = {}

    def check_all(self, paths: list[Path]) -> list[Checked]:
        results: list[Checked] = []
        alone: list[Checked] = []
        for path in paths:
            whole = Checked(path.name, path)
            with whole.attempt():
                if _is_model_folder(path):
                    alone.append(self._check_model(path))
                    results.append(alone[-1])
                elif names := folders.model_names(path):
                    if doubt := oddities.of_repository(path):
                        whole.error((), *f"this is no repository: {doubt}".split("; ", 1))
                    results += [self._check_model(path / name) for name in names]
                else:
                    fix = "a repository holds MODEL/config.pbtxt and MODEL/1/, for each model"
                    whole.error((), "this folder holds no model", fix)
            if not whole.ok:
                results.append(whole)
        for result in results:
            self._check_steps(result, results, is_alone=result in alone)
        self._check_nesting()
        self._blame_steps(results)
        return results

    def _check_model(self, folder: Path) -> Checked:
        name = _spelt_out(folder).name
        result = Checked(name, folder)
        with result.attempt(), ExitStack() as stack:
            result.source = folders.config_path(folder, self._settings.model_config_name)
            result.add(oddities.stray_names(folder, result.source))
            config = result.config = read_config(result.source) if result.source else ModelConfig()
            with result.attempt(("model_repository_agents",)):
                folder = run_agents(config, folder, stack)
            with result.attempt():
                apply_defaults(config, name)
            config.name = name
            apply_defaults(config, name)

            versions: list[int] = []
            available = folders.version_numbers(folder)
            with result.attempt(("version_policy",) if available else ()):
                versions = folders.select_versions(config, available)
            if available or config.backend or config.platform:
                with result.attempt():
                    resolve_backend(config, folders.version_file_names(folder))
            result.add(validate_config(config, source=result.source, complete=False))
            self._versions[result] = dict.fromkeys(versions, config)
            result.is_complete = is_ensemble(config)
            is_sound = result.ok
            check_named_files(result, config, folder)
            if config.backend:
                self._check_backend(result, config, folder, is_sound)
            result.add(oddities.of_labels(folder, result.config))
            if result.ok:
                with result.attempt(("sequence_batching", "state")):
                    read_initial_state(config, folder)
        return result

    def _check_backend(
        self, result: Checked, config: ModelConfig, folder: Path, is_sound: bool
    ) -> None:
        directories = [folder / str(version) for version in self._versions[result]]
        directories = [each for each in directories if check_model_file(result, config, each)]
        # A custom operator library is code too.
        only_reads = config.backend == "onnxruntime" and not config.HasField("model_operations")
        with result.attempt(("backend",) if _names_backend(result) else ("platform",)):
            backend = self._backends.open(config)
            for directory in directories if is_sound and (only_reads or self._open_models) else ():
                with result.attempt():
                    result.config = self._complete(result, config, backend, directory)
                    result.is_complete = True
                    self._versions[result][int(directory.name)] = result.config
            for directory in directories if is_sound and not self._open_models else ():
                with result.attempt():
                    model = backend.model_context(result.name, directory, config, self._settings)
                    backend.hooks.tritoncore_check(model=model)
            if is_sound and result.config is not None:
                # Configs are often checked on a machine that has no GPU, for one that has.
                severity = Severity.ERROR if inventory().gpus else Severity.WARNING
                with result.attempt(("instance_group",), severity):
                    placed = deepcopy(result.config)
                    place(placed, backend.traits, self._settings)
                    result.config = placed

    def _complete(
        self, result: Checked, config: ModelConfig, backend: OpenBackend, directory: Path
    ) -> ModelConfig:
        context = backend.model_context(result.name, directory, config, self._settings)
        context.is_check = True
        with backend.hooks.tritoncore_model(model=context) or ExitStack():
            config = context.config
        apply_defaults(config, result.name)
        result.add(validate_config(config, source=result.source))
        if result.ok:
            with result.attempt(("model_warmup",)):
                warmup.read_samples(directory.parent, config)
        return config

    def _check_steps(self, result: Checked, results: list[Checked], *, is_alone: bool) -> None:
        if result.config is None or not is_ensemble(result.config):
            return
        known = {other.name: other for other in results}
        known |= {other.name: other for other in results if other.path.parent == result.path.parent}
        configs: dict[tuple[str, int], ModelConfig] = {}
        for index, step in enumerate(result.config.ensemble_scheduling.step):
            name, version = step.model_name, step.model_version
            where = ("ensemble_scheduling", "step", index)
            label = f"step {index + 1} ('{name}')"
            if is_alone and name not in known:
                neighbours = _spelt_out(result.path).parent
                if name in folders.model_names(neighbours):
                    known[name] = beside = self._check_model(neighbours / name)
                    self._check_steps(beside, [*results, beside], is_alone=True)
                else:
                    fix = "check the repository that holds both"
                    result.warn(where, f"{label} is not beside it, so was not checked", fix)
                    continue
            if name not in known:
                fix = (
                    f"add the repository that holds it as a further PATH, or {suggest(name, known)}"
                )
                result.error(where, f"{label} is not in the repository", fix)
                continue
            model = known[name]
            self._steps.setdefault(result, []).append(model)
            served = self._versions.get(model, {})
            if served and version >= 0 and version not in served:
                message = f"{label} asks for version {version}, but the model serves {list(served)}"
                result.error((*where, "model_version"), message, "use -1 for the latest")
            elif served:
                chosen = served[version if version >= 0 else max(served)]
                if _knows_its_tensors(model, chosen):
                    configs[name, version] = chosen
        result.add(
            check_ensemble(result.config, lambda *step: configs.get(step), source=result.source)
        )

    def _check_nesting(self) -> None:
        # An ensemble that names itself is reported with its wiring.
        graph = {model: set(steps) - {model} for model, steps in self._steps.items()}
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle: list[Checked] = error.args[1][::-1]
            message = f"it contains itself: {' -> '.join(model.name for model in cycle)}"
            cycle[0].error(("ensemble_scheduling",), message, "remove one of those steps")

    def _blame_steps(self, results: list[Checked]) -> None:
        """An ensemble cannot load without its steps, however deep the one that failed."""
        while failing := [
            (whole, step)
            for whole, steps in self._steps.items()
            for step in dict.fromkeys(steps)
            if whole.ok and not step.ok
        ]:
            for whole, step in failing:
                fix = "correct those" if step in results else f"run tritoncore check {step.path}"
                whole.error(("ensemble_scheduling",), f"its step '{step.name}' has errors", fix)


def _spelt_out(path: Path) -> Path:
    """Not `resolve`: a link's own name is the model's, and its target may be unreachable."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _names_backend(result: Checked) -> bool:
    return result.source is not None and bool(read_config(result.source).backend)


def _knows_its_tensors(model: Checked, config: ModelConfig) -> bool:
    return model.is_complete or bool(config.input and config.output)
