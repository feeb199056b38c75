"""A real server on the stand-in driver, whose models come and go with each test."""

import itertools
from collections import Counter
from contextlib import contextmanager

import pytest
import tritonclient.http as http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.process import ServerProcess
from tests.support.repository import gives, takes, write_model


class Session:
    """Without a `driver` it uses the machine's own."""

    def __init__(self, folder, driver, *flags):
        self.folder, self.driver = folder, driver
        self._repository = folder / "models"
        self._repository.mkdir()
        self._names = (f"model{number}" for number in itertools.count())
        self._loaded = []
        self._seen_before = Counter()
        flags = ("--model-control-mode=explicit", *flags)
        env = driver.env if driver else None
        self.process = ServerProcess(self._repository, *flags, env=env, log_folder=folder)

    def __enter__(self):
        self.process.__enter__()
        return self

    def __exit__(self, *_):
        self.process.__exit__()

    @contextmanager
    def case(self):
        self._seen_before = self.driver.events()
        yield
        while self._loaded:
            self.post(f"/v2/repository/models/{self._loaded.pop()}/unload")
        assert not [line for line in self._news() if line.startswith("violation")]

    def seen(self, *events):
        """How often the driver has logged each of these in this case."""
        news = self._news()
        return tuple(news[event] for event in events)

    def _news(self):
        return self.driver.events() - self._seen_before

    def post(self, path, **options):
        response = self.process.request("POST", path, **options)
        if not response.ok:
            raise InferenceServerException(response.json()["error"])
        return response

    def load(self, *config, files=None):
        name = next(self._names)
        write_model(self._repository, name, *config, files=files)
        self.post(f"/v2/repository/models/{name}/load")
        self._loaded.append(name)
        return name

    def load_chain(self, *models):
        """An ensemble of models that each turn rows X into rows Y."""
        tensors = ["X", *(f"between{index}" for index in range(1, len(models))), "Y"]
        steps = [
            f'step {{ model_name: "{model}" model_version: -1 '
            f'input_map {{ key: "X" value: "{given}" }} '
            f'output_map {{ key: "Y" value: "{made}" }} }}'
            for model, (given, made) in zip(models, itertools.pairwise(tensors), strict=True)
        ]
        return self.load(
            'platform: "ensemble" max_batch_size: 4',
            takes("X", "FP32", [3]),
            gives("Y", "FP32", [3]),
            f"ensemble_scheduling {{ {' '.join(steps)} }}",
        )

    def config(self, name):
        return self.process.request("GET", f"/v2/models/{name}/config").json()

    def infer(self, name, sequence=None, **arrays):
        inputs = [
            http.InferInput(key, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for key, a in arrays.items()
        ]
        body, length = http.InferenceServerClient.generate_request_body(inputs, **sequence or {})
        header = "Inference-Header-Content-Length"
        response = self.post(f"/v2/models/{name}/infer", data=body, headers={header: str(length)})
        length = int(response.headers[header]) if header in response.headers else None
        result = http.InferenceServerClient.parse_response_body(response.content, False, length)
        names = (output["name"] for output in result.get_response()["outputs"])
        return {name: result.as_numpy(name) for name in names}

    @contextmanager
    def refused(self, *words):
        with pytest.raises(InferenceServerException) as refusal:
            yield
        for word in words:
            assert word in refusal.value.message()
