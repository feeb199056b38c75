"""Cloud repositories, against servers on the loopback address."""

import json
import logging
import os
import shutil
import socket
import subprocess
from base64 import b64encode
from contextlib import contextmanager

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.repository.harness import adder
from tests.support.process import free_ports
from tests.support.waiting import wait_until
from tritoncore.backend import ServingError
from tritoncore.repository.stores import buckets, cloud


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "TRITON_", "STORAGE_")):
            monkeypatch.delenv(name)
    (tmp_path / "mount").mkdir()
    variables = {
        "HOME": str(tmp_path),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "TRITON_AWS_MOUNT_DIRECTORY": str(tmp_path / "mount"),
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def s3_address():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "{}:{}".format(*server.get_host_and_port())
    server.stop()


class Bucket:
    def __init__(self, address, name):
        self.name = name
        self.location = f"s3://{address}/{name}/team/models"
        self.client = boto3.session.Session().client("s3", endpoint_url=f"http://{address}")
        self.client.create_bucket(Bucket=name)

    def put(self, key, content=b""):
        self.client.put_object(Bucket=self.name, Key=f"team/models/{key}", Body=content)

    def upload(self, folder):
        for key, content in files_of(folder):
            self.put(key, content)


def files_of(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return [(str(path.relative_to(folder.parent)), path.read_bytes()) for path in paths]


@pytest.fixture
def bucket(s3_address):
    return Bucket(s3_address, "bucket-" + os.urandom(4).hex())


def test_s3_model_is_served_updated_and_cleaned_up(serve, models, bucket, tmp_path):
    bucket.upload(adder(models, "my model", 1))
    for marker in ("", "my model/", "my model/1/", "my model/1/empty.txt"):
        bucket.put(marker)
    bucket.put("my model/1/odd #name 100%.bin", b"odd")
    bucket.upload(adder(models, "my model 2", 9))
    server = serve(model_repository=[bucket.location], load_model=["my model"])
    first = server.backend.folders["my model"]
    assert first.is_relative_to(tmp_path / "mount")
    assert (first / "1/odd #name 100%.bin").read_bytes() == b"odd"
    inode = (first / "config.pbtxt").stat().st_ino
    assert (server.infer("my model"), server.index("my model 2")) == (1, [{"name": "my model 2"}])

    server.load("my model")
    assert server.backend.folders["my model"] == first
    bucket.put("my model/2/amount", b"2")
    server.load("my model")
    assert server.infer("my model") == 2
    assert (server.backend.folders["my model"] / "config.pbtxt").stat().st_ino == inode
    server.stop()
    assert not any((tmp_path / "mount").iterdir())


def test_listings_are_paged(bucket, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    for number in range(8):
        bucket.put(f"m{number}/1/file", b"x")
        bucket.put(f"m0/1/part{number}", b"x")
    assert bucket.client.list_objects_v2(Bucket=bucket.name)["IsTruncated"]
    store = cloud.CloudStore(bucket.location)
    assert (len(store.names()), len(store.fingerprint("m0"))) == (8, 9)


def test_failed_download_keeps_the_old_copy_and_polling_tries_again(
    serve, models, bucket, monkeypatch
):
    bucket.upload(adder(models, "m", 1))
    server = serve(
        model_repository=[bucket.location], model_control_mode="poll", repository_poll_secs=0.05
    )
    listed = cloud.CloudStore.fingerprint
    vanished = {"2/vanished": cloud._Stamp(5, None, 0)}
    monkeypatch.setattr(cloud.CloudStore, "fingerprint", lambda *args: listed(*args) | vanished)
    bucket.put("m/2/amount", b"2")
    wait_until(lambda: "cannot download" in server.index("m")[0].get("reason", ""))
    assert (server.infer("m"), server.ready) == (1, True)
    bucket.put("m/2/vanished", b"12345")
    wait_until(lambda: server.infer("m") == 2)


def test_object_that_changes_under_a_download_fails_it(bucket, tmp_path):
    bucket.put("m/1/weights", b"old")
    store = cloud.CloudStore(bucket.location)
    files = store.fingerprint("m")
    bucket.put("m/1/weights", b"new")
    with pytest.raises(ServingError, match="changed while"), store.fetch("m", files):
        pass
    assert not any((tmp_path / "mount").iterdir())


def test_progress_is_logged(bucket, monkeypatch, caplog):
    monkeypatch.setattr(cloud, "_PROGRESS_SECS", 0)
    bucket.put("m/1/weights", bytes(9_000_000))
    store = cloud.CloudStore(bucket.location)
    with caplog.at_level(logging.INFO), store.fetch("m", store.fingerprint("m")):
        assert len([line for line in caplog.messages if line.endswith("of 9.0 MB")]) >= 2


def test_missing_bucket_is_named(serve, s3_address):
    with pytest.raises(ServingError, match=r"no-such-bucket.*NoSuchBucket"):
        serve(model_repository=[f"s3://{s3_address}/no-such-bucket"])


def test_credentials_from_an_aws_profile(bucket, monkeypatch, tmp_path):
    bucket.put("m/1/file", b"x")
    file = tmp_path / "credentials"
    file.write_text("[team]\naws_access_key_id = team-key\naws_secret_access_key = dummy\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert buckets.connect(bucket.location).credential_provider()["access_key_id"] == "team-key"
    assert cloud.CloudStore(bucket.location).names() == ["m"]


@pytest.mark.parametrize(
    ("location", "endpoint", "prefix", "key"),
    [
        ("s3://bucket", None, None, "general"),
        ("s3://bucket/a//b/", None, "a/b", "general"),
        ("s3://127.0.0.1:9/bucket/a", "http://127.0.0.1:9", "a", "general"),
        ("s3://https://127.0.0.1:9/bucket/a", "https://127.0.0.1:9", "a", "special"),
    ],
)
def test_s3_path_forms_and_the_credential_file(
    monkeypatch, tmp_path, location, endpoint, prefix, key
):
    keys = {"": "general", "s3://https://127.0.0.1:9/bucket": "special"}
    entries = {path: {"key_id": key, "secret_key": "dummy"} for path, key in keys.items()}
    (tmp_path / "keys.json").write_text(json.dumps({"s3": entries}))
    monkeypatch.setenv("TRITON_CLOUD_CREDENTIAL_PATH", str(tmp_path / "keys.json"))
    client = buckets.connect(location)
    config = client.config
    assert (config["bucket"], config.get("endpoint"), client.prefix) == ("bucket", endpoint, prefix)
    assert config["access_key_id"] == key


@contextmanager
def emulator(port, program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, *arguments], **options) as process:
        try:
            wait_until(listening, program)
            yield
        finally:
            process.kill()


@pytest.mark.slow
def test_azure_against_azurite(serve, models, monkeypatch, tmp_path):
    blob = pytest.importorskip("azure.storage.blob")
    (port,), key = free_ports(1), b64encode(b"dummy").decode()
    endpoint = f"http://127.0.0.1:{port}/account"
    monkeypatch.setenv("AZURITE_ACCOUNTS", f"account:{key}")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "account")
    monkeypatch.setenv("AZURE_STORAGE_KEY", key)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
    flags = "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"
    address = "--blobHost", "127.0.0.1", "--blobPort", str(port)
    with emulator(port, "azurite-blob", *address, *flags, cwd=tmp_path):
        service = blob.BlobServiceClient(endpoint, {"account_name": "account", "account_key": key})
        container = service.create_container("container")
        for name, content in files_of(adder(models, "m", 5)):
            container.upload_blob(f"models/{name}", content)
        server = serve(model_repository=["as://account/container/models"], load_model=["*"])
        assert server.infer("m") == 5


@pytest.mark.slow
def test_gcs_against_fake_gcs_server(serve, monkeypatch, tmp_path):
    (port,) = free_ports(1)
    adder(tmp_path / "data/bucket/models", "m", 5)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{port}")
    address = "-scheme=http", "-host=127.0.0.1", f"-port={port}", f"-public-host=127.0.0.1:{port}"
    with emulator(port, "fake-gcs-server", *address, "-backend=memory", f"-data={tmp_path}/data"):
        server = serve(model_repository=["gs://bucket/models"], load_model=["*"])
        assert server.infer("m") == 5
