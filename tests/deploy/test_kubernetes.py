"""The chart, put before helm and a real API server. There is no node, so no pod runs."""

import json
import os
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import requests
import yaml

from tests.cli.parsing import settings_from
from tests.support.process import free_ports
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
NAMESPACE = "serving"
VALUES = {
    "bucket": {"models": {"uri": "s3://bucket/models"}},
    "gpu": {
        "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "gpus": 2,
        "autoscaling": {"enabled": True},
        "shutdown": {"delaySeconds": 20, "timeoutSeconds": 300},
        "args": ['--backend-config=python,motto=say "a: b" # {x}\nnext'],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "volumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
        "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
        "probes": {"scheme": "HTTPS", "httpHeaders": [{"name": "key", "value": "1"}]},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    },
}


class Cluster:
    def __init__(self, url, token, certificate):
        self.url, self.token, self.certificate = url, token, certificate

    def request(self, method, path, body=None):
        return requests.request(
            method,
            self.url + path,
            json=body,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=self.certificate,
            timeout=TIMEOUT,
        )

    def is_ready(self):
        with suppress(OSError):
            return self.request("GET", "/readyz").ok

    def get(self, group, resource):
        response = self.request("GET", f"/apis/{group}/namespaces/{NAMESPACE}/{resource}")
        assert response.ok, response.text
        return response.json()

    def try_pod(self, spec):
        path = f"/api/v1/namespaces/{NAMESPACE}/pods?dryRun=All&fieldValidation=Strict"
        return self.request("POST", path, {"metadata": {"name": "trial"}, "spec": spec})


@pytest.fixture(scope="module")
def cluster(daemon, program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peers, port = free_ports(3)
    token, key, tokens = secrets.token_hex(), folder / "signing.key", folder / "tokens.csv"
    tokens.write_text(f"{token},admin,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True)
    daemon(
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls=http://127.0.0.1:{store}",
        f"--advertise-client-urls=http://127.0.0.1:{store}",
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
        f"--initial-advertise-peer-urls=http://127.0.0.1:{peers}",
        f"--initial-cluster=default=http://127.0.0.1:{peers}",
    )
    daemon(
        "kube-apiserver",
        f"--etcd-servers=http://127.0.0.1:{store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
    cluster = Cluster(f"https://127.0.0.1:{port}", token, str(folder / "apiserver.crt"))
    wait_until(cluster.is_ready, "the API server", timeout=150)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    for path, metadata in [
        ("namespaces", {"name": NAMESPACE, "labels": labels}),
        (f"namespaces/{NAMESPACE}/serviceaccounts", {"name": "default"}),
    ]:
        cluster.request("POST", f"/api/v1/{path}", {"metadata": metadata}).raise_for_status()
    return cluster


@pytest.fixture
def helm(program, tmp_path):
    def run(*arguments, values):
        # A home of its own, so that helm never finds a real cluster's configuration.
        return subprocess.run(
            [program("helm"), *arguments, DEPLOY / "chart", "--values=-"],
            input=json.dumps(values),
            env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]},
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture
def install(helm, cluster):
    def run(release, values):
        result = helm(
            "install",
            release,
            f"--namespace={NAMESPACE}",
            f"--kube-apiserver={cluster.url}",
            f"--kube-token={cluster.token}",
            f"--kube-ca-file={cluster.certificate}",
            values=values,
        )
        assert result.returncode == 0, result.stderr
        assert "unknown field" not in result.stderr
        deployment = cluster.get("apps/v1", f"deployments/{release}-tritoncore")["spec"]
        trial = cluster.try_pod(deployment["template"]["spec"])
        assert trial.ok, trial.text
        return deployment

    return run


@pytest.mark.parametrize("name", VALUES)
def test_chart_lints(helm, name):
    result = helm("lint", "--strict", values=VALUES[name] | {"podMonitor": {"enabled": True}})
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "set either models.uri or models.volume"),
        (VALUES["bucket"] | {"shutdown": {"delaySeconds": 60}}, "must be less than"),
    ],
)
def test_chart_refuses_values_that_cannot_work(helm, values, message):
    assert message in helm("template", values=values).stderr


def test_api_keys_come_from_a_mounted_secret(helm):
    values = VALUES["bucket"] | {"apiKeys": {"secretName": "clients", "key": "1"}}
    text = helm("template", "--show-only=templates/deployment.yaml", values=values).stdout
    pod = yaml.safe_load(text)["spec"]["template"]["spec"]
    mount, volume = pod["containers"][0]["volumeMounts"][-1], pod["volumes"][-1]
    assert f"--api-key-file={mount['mountPath']}/keys" in pod["containers"][0]["args"]
    assert (mount["name"], "subPath" in mount) == (volume["name"], False)
    assert volume["secret"] == {"secretName": "clients", "items": [{"key": "1", "path": "keys"}]}


def test_default_release_meets_the_restricted_pod_standard(install):
    deployment = install("bucket", VALUES["bucket"])
    (container,) = deployment["template"]["spec"]["containers"]
    assert deployment["replicas"] == 2
    assert container["image"].endswith("-cpu")
    assert container["readinessProbe"]["httpGet"]["path"] == "/v2/health/ready"
    assert container["livenessProbe"]["httpGet"]["path"] == "/v2/health/live"
    settings = settings_from(*container["args"][1:])
    assert (settings.model_repository, settings.max_held_bytes) == (["s3://bucket/models"], 1 << 30)


def test_gpu_release_scales_on_the_adapters_metric(install, cluster):
    pod = install("gpu", VALUES["gpu"])["template"]["spec"]
    (container,) = pod["containers"]
    assert container["image"].endswith("-gpu")
    assert container["resources"]["limits"] == {"cpu": "2", "memory": "4Gi", "nvidia.com/gpu": "2"}
    settings = settings_from(*container["args"][1:])
    assert settings.backend_config == {"python": {"motto": 'say "a: b" # {x}\nnext'}}
    assert (settings.exit_delay_secs, settings.exit_timeout_secs) == (20, 300)
    assert pod["terminationGracePeriodSeconds"] == 305

    autoscaler = cluster.get("autoscaling/v2", "horizontalpodautoscalers/gpu-tritoncore")["spec"]
    (rule,) = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    assert autoscaler["scaleTargetRef"]["name"] == "gpu-tritoncore"
    assert autoscaler["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]


def test_kserve_runtimes_container_is_a_valid_restricted_pod(cluster):
    containers = yaml.safe_load((DEPLOY / "kserve-runtime.yaml").read_text())["spec"]["containers"]
    trial = cluster.try_pod({"containers": containers})
    assert trial.ok, trial.text
    del containers[0]["securityContext"]
    assert "violates PodSecurity" in cluster.try_pod({"containers": containers}).text
