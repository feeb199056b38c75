"""Which of the server's models the routes can call, and by what names."""

import time

from tritoncore.api import Code, ModelView, ServerApi, ServingError
from tritoncore_transformers.hub import served_name
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.signatures import HUB_NAME_KEY, TASK_KEY, parameter
from tritoncore_transformers.values import invalid

_STARTED = int(time.time())
_LISTED = 20


def task_of(model: ModelView) -> str:
    """Empty if the routes cannot call it."""
    config = model.config
    if task := parameter(config, TASK_KEY):
        return task
    is_like_vllm = (
        config.model_transaction_policy.decoupled
        and any(each.name == "text_input" for each in config.input)
        and any(each.name == "text_output" for each in config.output)
    )
    return "generate" if is_like_vllm else ""


def public_name(model: ModelView) -> str:
    hub_name = parameter(model.config, HUB_NAME_KEY)
    return hub_name if served_name(hub_name) == model.name else model.name


async def find(server: ServerApi, name: str, task: str = "") -> ModelView:
    """By its own name or the hub's. Without a name, the only model that does the task."""
    if not name:
        return _only_model(server, task)
    try:
        model = await server.require_model(served_name(name))
    except ServingError as error:
        if error.code is not Code.NOT_FOUND:
            raise
        models = _models(server)
        named = [each for each in models if parameter(each.config, HUB_NAME_KEY) == name]
        if len(named) != 1:
            raise _unknown(name, [each for each in models if task in ("", task_of(each))]) from None
        model = named[0]
    if task and task_of(model) != task:
        does = f"its task is {task_of(model)}" if task_of(model) else "call it through /v2/models"
        raise invalid(f"model {name!r:.300} cannot {task}; {does}")
    return model


async def list_models(visit: Visit) -> object:
    return {"object": "list", "data": list(map(_description, _models(visit.server)))}


async def describe_model(visit: Visit) -> object:
    model = await find(visit.server, name := visit.request.path_params["name"])
    if not task_of(model):
        raise _unknown(name, _models(visit.server))
    return _description(model)


def _models(server: ServerApi) -> list[ModelView]:
    """One version of each, since the routes call whichever the server gives for its name."""
    return list({model.name: model for model in server.models() if task_of(model)}.values())


def _only_model(server: ServerApi, task: str) -> ModelView:
    models = [model for model in _models(server) if task_of(model) == task]
    if len(models) > 1:
        raise invalid(f"several models can {task}; name one in 'model': {_names(models)}")
    if not models:
        code = Code.NOT_FOUND if server.ready else Code.UNAVAILABLE
        raise ServingError(f"no model that can {task} is loaded", code)
    return models[0]


def _unknown(name: str, models: list[ModelView]) -> ServingError:
    message = f"Request for unknown model: {name!r:.300}; the models here are: {_names(models)}"
    return ServingError(message, Code.NOT_FOUND)


def _names(models: list[ModelView]) -> str:
    return (
        ", ".join(map(public_name, models[:_LISTED])) + ", ..." * (len(models) > _LISTED) or "none"
    )


def _description(model: ModelView) -> dict[str, object]:
    about = {"object": "model", "created": _STARTED, "owned_by": "tritoncore"}
    return {"id": public_name(model), **about, "task": task_of(model)}
