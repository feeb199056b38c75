"""Flags that shape the port: TLS, keys, limits, keep-alive, the transport, and shutdown."""

import select
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest.mock import MagicMock

import grpc
import numpy as np
import pytest

from tests.grpc_frontend.served import Client, outputs_of, refused, request, unwrap, write_models
from tests.grpc_frontend.toy import options_for
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.errors import ServingError
from tritoncore_frontends.common.listening import listening_sockets
from tritoncore_frontends.common.tls import tls_context


@pytest.fixture(scope="module")
def identities(tmp_path_factory):
    """Self-signed (certificate, key) paths, by name."""
    folder, made = tmp_path_factory.mktemp("tls"), {}
    for name in ("server", "friend", "stranger"):
        certificate, key = made[name] = folder / f"{name}.crt", folder / f"{name}.key"
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-out", certificate, "-keyout", key]
        subprocess.run([*command.split(), *subject, *files], check=True, capture_output=True)
    return made


@pytest.mark.parametrize(
    ("flag", "admitted"),
    [("--grpc-use-ssl", {"friend", "stranger", None}), ("--grpc-use-ssl-mutual", {"friend"})],
)
def test_tls(launch_with, identities, flag, admitted):
    certificate, key = identities["server"]
    files = f"--grpc-server-cert={certificate}", f"--grpc-server-key={key}"
    server = launch_with(flag, *files, f"--grpc-root-cert={identities['friend'][0]}")
    for name in ("friend", "stranger", None):
        own = [path.read_bytes() for path in identities.get(name, ())][::-1]
        with Client(server, grpc.ssl_channel_credentials(certificate.read_bytes(), *own)) as client:
            if name in admitted:
                assert outputs_of(client.infer(request("echo"))) == {"OUT": [1, 2]}
            else:
                with refused("UNAVAILABLE"):
                    client.call("ServerLive")
    with Client(server) as plain, refused("UNAVAILABLE"):
        plain.call("ServerLive")


def test_retired_tls_connection_delivers_its_last_reply(launch, tmp_path, identities):
    certificate, key = identities["server"]
    files = f"--grpc-server-cert={certificate}", f"--grpc-server-key={key}"
    models = write_models(tmp_path / "models")
    server = launch(models, "--grpc-use-ssl", *files, "--grpc-max-connection-age=100")
    large = np.arange(3_000_000, dtype=np.int32)
    with Client(server, grpc.ssl_channel_credentials(certificate.read_bytes())) as client:
        message = request("puppet", "old", {"IN": large}, gated=True)
        call = client.stub.ModelInfer.future(message, TIMEOUT)
        client.wait_for("puppet", "old.started")
        time.sleep(0.2)  # The client hides the GOAWAY from us.
        client.open_gate("puppet", "old")
        assert call.result().raw_output_contents == [large.tobytes()]
        assert client.call("ServerLive").live


def test_tls_mistakes_name_their_flag(identities):
    certificate, key = identities["server"]
    sound = f"--grpc-server-cert={certificate}", f"--grpc-server-key={key}", "--grpc-use-ssl"
    for flags, naming in (
        (["--grpc-server-key="], "needs --grpc-server-key"),
        ([f"--grpc-server-cert={certificate}.gone"], "cannot read --grpc-server-cert"),
        ([f"--grpc-server-key={identities['friend'][1]}"], "its own key"),
        (["--grpc-use-ssl-mutual"], "needs --grpc-root-cert"),
        (["--grpc-use-ssl-mutual", f"--grpc-root-cert={key}"], "holds no certificate"),
    ):
        with pytest.raises(ServingError, match=naming):
            tls_context(options_for(*sound, *flags), "grpc")


@pytest.fixture(scope="module")
def guarded(transport, launch_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    return launch_for_module(
        write_models(folder / "models"),
        transport,
        "--grpc-restricted-protocol=inference,health:key=sesame",
        "--grpc-header-forward-pattern=tenant|key",
        "--grpc-max-message-size=1000000",
        "--grpc-infer-response-compression-level=high",
        "--grpc-keepalive-time=100",
        "--grpc-keepalive-timeout=2000",
        "--grpc-keepalive-permit-without-calls",
    )


KEY = [("triton-grpc-protocol-key", "sesame")]


def test_restricted_methods_need_the_key(guarded):
    with Client(guarded) as client:
        for metadata in ([], [("key", "sesame")], [("triton-grpc-protocol-key", "wrong")]):
            with refused(
                "PERMISSION_DENIED",
                "This protocol is restricted, expecting header 'triton-grpc-protocol-key'",
            ):
                client.infer(request("echo"), metadata=metadata)
        with client.stream() as stream, refused("PERMISSION_DENIED"):
            stream.read()
        with refused("PERMISSION_DENIED"):
            client.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", TIMEOUT)
        assert client.call("ServerLive", KEY).live
        assert client.call("ModelConfig", name="echo").config.name == "echo"
    assert "sesame" not in guarded.log()


def test_matching_headers_reach_the_model_but_keys_do_not(guarded):
    metadata = [
        *KEY,
        ("x-tenant", "42"),
        ("x-tenant", "43"),
        ("x-other", "no"),
        ("tenant-bin", b"\xff"),
    ]
    with Client(guarded) as client, client.stream(metadata) as stream:
        stream.send(request("puppet"))
        responses = stream.read().infer_response, client.infer(request("puppet"), metadata=metadata)
    for response in responses:
        texts = {k: v for k, v in unwrap(response.parameters).items() if isinstance(v, str)}
        assert texts == {"x-tenant": "42, 43"}


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_message_size_limit(guarded, compression):
    large = request("echo", inputs={"IN": np.zeros(300_000, np.int32)})
    with Client(guarded) as client:
        with refused("RESOURCE_EXHAUSTED", "larger than max"):
            client.infer(large, metadata=KEY, compression=compression)
        with client.stream(KEY) as stream, refused("RESOURCE_EXHAUSTED", "larger than max"):
            stream.send(large)
            stream.read()


@contextmanager
def relay(server):
    """A stand-in for `server` that forwards one connection and counts the bytes coming back."""

    def forward():
        far = socket.create_connection(("127.0.0.1", server.ports["grpc"]))
        with suppress(OSError), far, entrance.accept()[0] as near:
            while True:
                source, *_ = select.select([near, far], [], [])[0]
                if not (data := source.recv(1 << 16)):
                    return
                tap.received += len(data) if source is far else 0
                (near if source is far else far).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as entrance:
        tap = SimpleNamespace(grpc=f"127.0.0.1:{entrance.getsockname()[1]}", received=0)
        threading.Thread(target=forward, daemon=True).start()
        yield tap


def test_responses_are_compressed(guarded):
    zeros = np.zeros(200_000, np.int32)
    message = request("echo", inputs={"IN": zeros})
    with relay(guarded) as tap, Client(tap) as client, client.stream(KEY) as stream:
        stream.send(message, message)
        responses = [each.infer_response for each in stream.finish()]
        responses.append(client.infer(message, metadata=KEY))
    assert [response.raw_output_contents for response in responses] == [[zeros.tobytes()]] * 3
    assert tap.received < zeros.nbytes / 20


def test_quiet_connection_is_pinged(guarded):
    settings, acknowledgement = b"\0\0\0\4\0\0\0\0\0", b"\0\0\0\4\1\0\0\0\0"
    with socket.create_connection(("127.0.0.1", guarded.ports["grpc"]), TIMEOUT) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + acknowledgement)
        frames, kinds = connection.makefile("rb"), []
        while 6 not in kinds:
            header = frames.read(9)
            assert header, f"closed after the frame types {kinds}"
            frames.read(int.from_bytes(header[:3]))
            kinds.append(header[3])


def test_port_in_use_is_explained(launch_with, guarded):
    second = launch_with(f"--grpc-port={guarded.ports['grpc']}", until=None)
    assert second.process.wait(TIMEOUT) != 0
    assert f"cannot listen for gRPC on {guarded.grpc}" in second.log()


@pytest.mark.slow
def test_servers_that_agree_share_a_port(launch_with):
    first = launch_with("--reuse-grpc-port")
    launch_with("--reuse-grpc-port", f"--grpc-port={first.ports['grpc']}")
    first.process.terminate()
    first.process.wait(TIMEOUT)
    with Client(first) as client:
        assert client.call("ServerLive").live


def test_pool_size_below_one_is_refused(capsys):
    with pytest.raises(SystemExit):
        options_for("--grpc-max-response-pool-size=0")
    assert "from 1 to" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "on_grpcio"), [("auto", False), ("queue", True)])
def test_only_aio_imports_grpcio_and_queue_names_it(launch, tmp_path, name, on_grpcio):
    models, flag = write_models(tmp_path / "models"), f"--grpc-transport={name}"
    server = launch(models, flag, env={"PYTHONPROFILEIMPORTTIME": "1"})
    with Client(server) as client:
        assert outputs_of(client.infer(request("echo"))) == {"OUT": [1, 2]}
    imported = {line.split("|")[-1].strip() for line in server.log().splitlines()}
    assert "jh2" in imported
    assert ("grpc" in imported) == on_grpcio


def test_ipv6(launch_with):
    server = launch_with("--grpc-address=::1")
    with Client(SimpleNamespace(grpc=f"[::1]:{server.ports['grpc']}")) as client:
        assert client.call("ServerLive").live


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]"])
def test_wildcard_stands_for_both_families(monkeypatch, host):
    create = MagicMock()
    monkeypatch.setattr(socket, "create_server", create)
    assert len(listening_sockets(host, 8001)) == 1
    assert create.call_args.args[0][:2] == ("::", 8001)
    assert create.call_args.kwargs["dualstack_ipv6"]


def test_log_has_tritons_words_once_the_models_are_loaded(guarded):
    wait_until(lambda: f"Started Metrics Service at {guarded.metrics}" in guarded.log())
    after = guarded.log().split(" is ready")[-1]
    assert f"Started GRPCInferenceService at {guarded.grpc}" in after
    assert f"Started HTTPService at {guarded.http}" in after
