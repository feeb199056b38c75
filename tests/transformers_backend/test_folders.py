"""Tiny models with random weights, from folders: classification, recovery, and refusals."""

import io
import json
import re
import shutil

import numpy as np
import psutil
import pytest
import tritonclient.http as httpclient
from PIL import Image

from tests.support.repository import write_model
from tests.support.waiting import TIMEOUT, wait_until
from tests.transformers_backend.hub import MINILM, client_of, folder_of, infer, post

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
LABELS = {"id2label": {0: "sad", 1: "calm", 2: "glad"}, "initializer_range": 0.5}
# A model's own code. The token 1029 is a question mark.
FRAGILE = """
import transformers
class FragileConfig(transformers.LlamaConfig):
    model_type = "fragile"
class FragileForCausalLM(transformers.LlamaForCausalLM):
    config_class = FragileConfig
    def forward(self, input_ids=None, **rest):
        assert 1029 not in input_ids, "no questions"
        return super().forward(input_ids, **rest)
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    import transformers as tf

    root = tmp_path_factory.mktemp("folders")
    tf.set_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder_of(MINILM))
    processor = tf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    parts = {
        "moods": (tf.BertForSequenceClassification(tf.BertConfig(**SMALL, **LABELS)), tokenizer),
        "faces": (
            tf.ViTForImageClassification(tf.ViTConfig(**SMALL, **LABELS, image_size=32)),
            processor,
        ),
        "fragile": (tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL, vocab_size=30522)), tokenizer),
    }
    for name, pair in parts.items():
        for part in pair:
            part.save_pretrained(root / name)
    (root / "fragile/fragile.py").write_text(FRAGILE)
    classes = {"AutoConfig": "FragileConfig", "AutoModelForCausalLM": "FragileForCausalLM"}
    config = json.loads((root / "fragile/config.json").read_text())
    config |= {"model_type": "fragile", "auto_map": {k: f"fragile.{v}" for k, v in classes.items()}}
    (root / "fragile/config.json").write_text(json.dumps(config))
    return root


@pytest.fixture(scope="module")
def server(serve, folders, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    (entry := repository / "faces").mkdir()
    (entry / "config.pbtxt").write_text('backend: "transformers"')
    shutil.copytree(folders / "faces", entry / "3")
    sources = [f"hf:{folders / name}" for name in ("moods", "fragile")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folders / "modules"))
        trust = "--backend-config=transformers,trust-remote-code=true"
        return serve(*sources, trust, beside=repository)


def assert_same(ours, theirs):
    assert [each["label"] for each in ours] == [each["label"] for each in theirs]
    assert [each["score"] for each in ours] == pytest.approx([e["score"] for e in theirs], abs=1e-4)


def test_text_classification_is_the_pipelines(server, folders):
    from transformers import pipeline

    library = pipeline("text-classification", str(folders / "moods"), top_k=None, truncation=True)
    texts = ["What a day", "long " * 600]
    expected = library(texts)
    assert_same(post(server, "/predict", inputs=texts[0]), expected[0])
    batch = post(server, "/predict", inputs=[[each] for each in texts])
    for ours, theirs in zip(batch, expected, strict=True):
        assert_same(ours, theirs)
    (pair,) = library([{"text": "a", "text_pair": "b"}], function_to_apply="none")
    assert_same(post(server, "/predict", inputs=["a", "b"], raw_scores=True), pair)
    best = infer(server, "moods", parameters={"top_k": 1}, text=texts)["label"]
    assert best == [each[0]["label"] for each in expected]
    assert "a pair" in post(server, "/predict", 422, inputs=["a", "b", "c"])["error"]


def classify_image(server, file):
    image = httpclient.InferInput("image", [1, 1], "BYTES")
    with httpclient.InferenceServerClient(server.http) as client:
        result = client.infer("faces", [image.set_data_from_numpy(np.array([[file]], object))])
    pairs = zip(result.as_numpy("label")[0], result.as_numpy("score")[0], strict=True)
    return [{"label": label.decode(), "score": score} for label, score in pairs]


def test_image_classification_is_the_pipelines(server, folders):
    from transformers import pipeline

    library = pipeline("image-classification", str(folders / "faces"))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8))
    # As a phone saves one that it took on its side.
    (turned := Image.Exif())[0x0112] = 6
    for mode, kind, options in (
        ("RGB", "JPEG", {"exif": turned}),
        ("P", "PNG", {}),
        ("RGBA", "WEBP", {}),
    ):
        image.convert(mode).save(file := io.BytesIO(), kind, **options)
        assert_same(classify_image(server, file.getvalue()), library(Image.open(file)))
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    for bad, words in (
        (b"text", "JPEG"),
        (file.getvalue()[:99], "decoded"),
        (huge.getvalue(), "9000"),
    ):
        with pytest.raises(httpclient.InferenceServerException, match=words):
            classify_image(server, bad)


def test_an_engine_or_its_process_that_dies_returns(server):
    def complete(prompt, status=200):
        return post(server, "/v1/completions", status, prompt=prompt, temperature=0, max_tokens=3)

    before = complete("hello")["choices"]
    assert "no questions" in complete("why?", 500)["error"]["message"]
    assert complete("hello")["choices"] == before
    (host,) = [
        child
        for child in psutil.Process(server.process.pid).children()
        if any("llguidance" in each.path for each in child.memory_maps())
    ]
    host.kill()
    wait_until(lambda: "SIGKILL" in server.log())
    assert complete("hello")["choices"] == before
    with pytest.raises(Exception, match="no chat template"):
        client_of(server).chat.completions.create(model="fragile", messages=[{"role": "user"}])


@pytest.fixture(scope="module")
def explicit(serve, folders):
    return serve("--model-control-mode=explicit", f"hf:{folders / 'fragile'}")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            {"config.json": '{"architectures": ["T5ForConditionalGeneration"]}'},
            "T5For.* not supported",
        ),
        ({"config.json": '{"architectures": ["Dinov2Model"], "image_size": 8}'}, "not supported"),
        ({"config.json": "{"}, "config.json is not valid JSON"),
        ({"notes.txt": ""}, "no config.json"),
        ({"model.json": '{"model": "/etc"}'}, "must name a model on the hub"),
        ({"model.json": '{"model": "a/b", "enforce_eager": true}'}, "not enforce_eager"),
    ],
)
def test_what_cannot_be_served_is_named(explicit, request, files, words):
    name = f"bad{request.node.callspec.indices['files']}"
    write_model(explicit.repository, name, 'backend: "transformers"', files=files)
    assert re.search(words, post(explicit, f"/v2/repository/models/{name}/load", 400)["error"])


def test_a_models_own_code_needs_the_operators_leave(explicit):
    refusal = post(explicit, "/v2/repository/models/fragile/load", 400)
    assert "trust-remote-code=true" in refusal["error"]


@pytest.mark.parametrize(
    ("source", "words"), [("hf:a/b/c", "hf:OWNER/NAME"), ("hf:./nowhere", "is no folder")]
)
def test_a_source_that_is_mistyped(launch, tmp_path, source, words):
    server = launch(tmp_path, source, until=None)
    assert (server.process.wait(TIMEOUT), words in server.log()) == (1, True)
