"""Real models, in both forms, against bare torch: `pytest -m slow tests/pytorch_backend`."""

import threading
import time
import warnings
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.export import Dim

from tests.pytorch_backend.saving import BATCH, exported, module_of, saved
from tests.pytorch_backend.test_aoti import QUICKLY
from tests.support.repository import gives, takes, write_model
from tritoncore.tensors import DATATYPES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

BERT = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [("How tall is it?", "It is 330 m tall."), ("Who?", "A rather longer answer " * 5)] * 2


def traced(model, inputs):
    with warnings.catch_warnings(action="ignore"):
        trace = torch.jit.trace(model, example_kwarg_inputs=inputs, strict=False)
    return {"model.pt": saved(torch.jit.save, trace)}


@pytest.fixture(scope="module")
def hub(launch_for_module, tmp_path_factory):
    """The server, and for each model its bare self and batches of inputs."""
    import transformers

    from examples.resnet.export import SOURCE, export

    repository, batching = tmp_path_factory.mktemp("models"), "max_batch_size: 4"
    resnet = transformers.AutoModelForImageClassification.from_pretrained(SOURCE).eval()
    images = [{"pixel_values": torch.randn(rows, 3, 224, 224)} for rows in (1, 3)]
    export(repository)
    tensors = takes("pixel_values", "FP32", [3, 224, 224]), gives("logits", "FP32", [1000])
    write_model(repository, "resnet_script", batching, *tensors, files=traced(resnet, images[1]))

    bert = transformers.AutoModelForSequenceClassification.from_pretrained(BERT).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    texts = [dict(tokenizer(PAIRS[:n], padding=True, return_tensors="pt")) for n in (1, 2, 3)]
    shapes = dict.fromkeys(texts[1], {0: BATCH, 1: Dim("length", max=512)})  # noqa: RUF024
    write_model(repository, "bert", files=exported(bert, **texts[1], shapes=shapes))
    tensors = *(takes(name, "INT64", [-1]) for name in texts[1]), gives("logits", "FP32", [1])

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.bert(input_ids, attention_mask, token_type_ids).logits

    write_model(repository, "bert_script", batching, *tensors, files=traced(Classifier(), texts[1]))
    server = launch_for_module(repository, "--model-control-mode=explicit")
    return server, {"resnet": (resnet, images), "bert": (bert, texts)}


@pytest.mark.parametrize("name", ["resnet", "resnet_script", "bert", "bert_script"])
def test_numbers_are_those_of_bare_torch(hub, name):
    server, models = hub
    assert (answer := server.request("POST", f"/v2/repository/models/{name}/load")).ok, answer.text
    model, batches = models[name.removesuffix("_script")]
    for protocol in ("http", "grpc"):
        library = import_module(f"tritonclient.{protocol}")
        with library.InferenceServerClient(getattr(server, protocol)) as client:
            for batch in batches:
                inputs = [
                    library.InferInput(key, [*x.shape], DATATYPES[x.numpy().dtype])
                    for key, x in batch.items()
                ]
                for tensor, x in zip(inputs, batch.values(), strict=True):
                    tensor.set_data_from_numpy(x.numpy())
                logits = client.infer(name, inputs).as_numpy("logits")
                np.testing.assert_allclose(logits, model(**batch).logits.detach(), atol=1e-4)
    assert "WARNING" not in server.log()
    assert not [line for line in server.log().splitlines() if line.startswith(("W", "E"))]


def test_server_answers_while_a_package_holds_the_gil(launch, tmp_path):
    def forward(self, x):
        square = x.expand(2500, 2500) / 2500
        return (square @ square @ square @ square)[0, :1]

    program = torch.export.export(module_of(forward), (torch.ones(1),))
    tensors = takes("INPUT__0", "FP32", [1]), gives("OUTPUT__0", "FP32", [1])
    path = write_model(tmp_path, "m", 'platform: "torch_aoti"', *tensors) / "1/model.pt2"
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=QUICKLY
    )
    server = launch(tmp_path)
    body = {"inputs": [{"name": "INPUT__0", "datatype": "FP32", "shape": [1], "data": [1]}]}
    run = threading.Thread(
        target=server.request, args=("POST", "/v2/models/m/infer"), kwargs={"json": body}
    )
    run.start()
    waits = []
    while run.is_alive():
        started = time.monotonic()
        assert server.request("GET", "/v2/health/ready").ok
        waits.append(time.monotonic() - started)
        time.sleep(0.01)
    print(f"{len(waits)} probes; the slowest took {max(waits) * 1000:.0f} ms")
    assert len(waits) > 10
    assert server.metric("nv_inference_request_success", model="m") == 1
