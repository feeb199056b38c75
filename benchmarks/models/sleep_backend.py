"""The model of sleep.py as a backend, which runs inside the server."""

import time
from contextlib import nullcontext

from tritoncore.backend import hookimpl

API_VERSION = 1


class Sleeper:
    def execute(self, requests):
        time.sleep(0.005)
        for request in requests:
            request.respond({"y": request.inputs["x"]})


@hookimpl
def tritoncore_instance(instance):
    return nullcontext(Sleeper())
