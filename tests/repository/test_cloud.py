"""Cloud repositories, against servers on the loopback address."""

import json
import logging
import os
import re
import shutil
import socket
import subprocess
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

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
    vanished = {"2/vanished": buckets.Stamp("team/models/m/2/vanished", 5, "", 0)}
    monkeypatch.setattr(cloud.CloudStore, "fingerprint", lambda *args: vanished | listed(*args))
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
    monkeypatch.setattr(cloud, "_PROGRESS_SECS", 0.001)
    bucket.put("m/1/weights", bytes(9_000_000))
    store = cloud.CloudStore(bucket.location)
    with caplog.at_level(logging.INFO), store.fetch("m", store.fingerprint("m")):
        assert len([line for line in caplog.messages if line.endswith("of 9.0 MB")]) >= 2


def test_missing_bucket_is_named(serve, s3_address):
    with pytest.raises(ServingError, match=r"no-such-bucket.*NoSuchBucket"):
        serve(model_repository=[f"s3://{s3_address}/no-such-bucket"])


def test_doubled_slashes_and_folder_markers(bucket):
    for key in ("m/1/file", "m//1//other", "/hidden/1/file"):
        bucket.put(key, b"x")
    bucket.put("m/1/cache/")
    store = cloud.CloudStore(bucket.location)
    assert store.names() == ["m"]
    with store.fetch("m", store.fingerprint("m")) as folder:
        assert sorted(files_of(folder)) == [("m/1/file", b"x"), ("m/1/other", b"x")]
        assert (folder / "1/cache").is_dir()


@pytest.fixture
def stub():
    """An S3 that keeps each request's headers, and gives `replies` before an empty listing."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.headers)
            status, code, headers = server.replies.pop(0) if server.replies else (200, "", {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            error = f"<Error><Code>{code}</Code></Error>"
            self.wfile.write((error if code else "<ListBucketResult/>").encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.replies = [], []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def signer(stub, location=None):
    """The key and the region that a listing was last signed with."""
    assert cloud.CloudStore(location or f"s3://{stub.address}/bucket").names() == []
    return re.search(r"Credential=(.*?)/\d+/(.*?)/", stub.seen[-1]["Authorization"]).groups()


def test_aws_files_and_variables_are_read_as_the_aws_tools_do(stub, monkeypatch, tmp_path):
    (tmp_path / ".aws").mkdir()
    keys = "aws_access_key_id = {}\naws_secret_access_key = dummy\n"
    (tmp_path / ".aws/config").write_text("[default]\nregion = eu-west-3\n" + keys.format("config"))
    (tmp_path / ".aws/credentials").write_text("[team]\n" + keys.format("team"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert signer(stub) == ("dummy", "eu-west-3")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "")
    assert signer(stub) == ("config", "eu-west-3")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert signer(stub) == ("config", "eu-north-1")
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert signer(stub) == ("team", "eu-north-1")


def test_a_host_in_the_path_beats_the_endpoint_variable(stub, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{stub.address}")
    assert signer(stub, "s3://bucket/a") == ("dummy", "us-east-1")
    bucket.put("m/1/file", b"x")
    assert cloud.CloudStore(bucket.location).names() == ["m"]


def test_a_public_bucket_is_asked_without_a_signature(stub, monkeypatch):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert cloud.CloudStore(f"s3://{stub.address}/bucket").names() == []
    assert "Authorization" not in stub.seen[0]


def test_slow_down_is_retried_and_a_bucket_is_followed_to_its_region(stub, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    stub.replies += [(503, "SlowDown", {})] * 9
    stub.replies += [(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-2"})]
    assert signer(stub) == ("dummy", "eu-west-2")


@pytest.mark.parametrize(
    ("path", "prefix", "key"),
    [("bucket", "", "general"), ("bucket/a//b/", "a/b/", "general"), ("own/a", "a/", "special")],
)
def test_s3_paths_and_the_credential_file(stub, monkeypatch, tmp_path, path, prefix, key):
    keys = {"": "general", f"s3://http://{stub.address}/own": "special"}
    entries = {start: {"key_id": key, "secret_key": "dummy"} for start, key in keys.items()}
    (tmp_path / "keys.json").write_text(json.dumps({"s3": entries}))
    monkeypatch.setenv("TRITON_CLOUD_CREDENTIAL_PATH", str(tmp_path / "keys.json"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "belongs-to-the-other-key")
    location = f"s3://http://{stub.address}/{path}"
    assert (buckets.connect(location)[1], signer(stub, location)[0]) == (prefix, key)
    assert "X-Amz-Security-Token" not in stub.seen[0]


def test_gcs_takes_a_federated_identity(stub, monkeypatch, tmp_path):
    pytest.importorskip("google.cloud.storage")
    account = {
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"http://{stub.address}/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "dummy")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    vendor, prefix = buckets.connect("gs://bucket/models")
    assert (vendor._bucket.client._credentials.info["audience"], prefix) == ("dummy", "models/")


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
