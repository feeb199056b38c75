"""Triton's cloud paths and settings, on each vendor's own client.

Whatever those settings leave open is the client's to find: keys, roles, regions and endpoints.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tritoncore.errors import invalid
from tritoncore.settings import BOOLEANS


class Stamp(NamedTuple):
    key: str
    size: int
    e_tag: str
    modified: float


class S3:
    PATH = r"s3://(?:(?P<scheme>https?://)?(?P<host>[^/]+:\d+)/)?(?P<bucket>[^/:]+)"

    def __init__(self, path: re.Match[str], given: Any) -> None:
        import boto3
        import botocore.config
        import botocore.session

        given = {key: value for key, value in (given or {}).items() if value}
        session = botocore.session.Session(profile=given.get("profile"))
        attempts = session.get_config_variable("max_attempts") or 10
        self._client = boto3.Session(botocore_session=session).client(
            "s3",
            endpoint_url=path["host"] and (path["scheme"] or "http://") + path["host"],
            # botocore alone among the AWS tools does not read this variable.
            region_name=given.get("region") or os.environ.get("AWS_REGION") or None,
            aws_access_key_id=given.get("key_id"),
            aws_secret_access_key=given.get("secret_key"),
            aws_session_token=given.get("session_token"),
            config=botocore.config.Config(
                signature_version=botocore.UNSIGNED if _is_on("AWS_SKIP_SIGNATURE") else None,
                retries={"mode": "standard", "total_max_attempts": attempts},
                max_pool_connections=64,
            ),
        )
        self._name = path["bucket"]

    def folders(self, prefix: str) -> Iterator[str]:
        for page in self._pages(Prefix=prefix, Delimiter="/"):
            yield from (each["Prefix"] for each in page.get("CommonPrefixes", ()))

    def objects(self, prefix: str) -> Iterator[Stamp]:
        for page in self._pages(Prefix=prefix):
            for o in page.get("Contents", ()):
                yield Stamp(o["Key"], o["Size"], o.get("ETag"), o["LastModified"].timestamp())

    def download(self, key: str, file: BinaryIO) -> None:
        self._client.download_fileobj(self._name, key, file)

    def _pages(self, **query: str) -> Any:
        return self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, **query)


class Gcs:
    PATH = r"gs://(?P<bucket>[^/]+)"

    def __init__(self, path: re.Match[str], key_file: Any) -> None:
        from google.auth import credentials, load_credentials_from_file
        from google.cloud.storage import Client

        keys = load_credentials_from_file(key_file)[0] if key_file else None
        if (emulator := os.environ.get("STORAGE_EMULATOR_HOST")) and "://" not in emulator:
            emulator = "http://" + emulator
        if emulator or _is_on("GOOGLE_SKIP_SIGNATURE"):
            keys = credentials.AnonymousCredentials()
        client = Client(None, keys, client_options={"api_endpoint": emulator})
        self._bucket = client.bucket(path["bucket"])

    def folders(self, prefix: str) -> Iterator[str]:
        for page in self._bucket.list_blobs(prefix=prefix, delimiter="/").pages:
            yield from page.prefixes

    def objects(self, prefix: str) -> Iterator[Stamp]:
        for blob in self._bucket.list_blobs(prefix=prefix):
            yield Stamp(blob.name, blob.size, blob.etag, blob.updated.timestamp())

    def download(self, key: str, file: BinaryIO) -> None:
        self._bucket.blob(key).download_to_file(file)


class Azure:
    PATH = r"as://(?P<account>[^/.]+)[^/]*/(?P<container>[^/]+)"

    def __init__(self, path: re.Match[str], given: Any) -> None:
        from azure.identity import DefaultAzureCredential, ManagedIdentityCredential
        from azure.storage.blob import ContainerClient

        def setting(key: str, variable: str) -> Any:
            return (given.get(key) if given else os.environ.get(variable)) or None

        account = setting("account_str", "AZURE_STORAGE_ACCOUNT") or path["account"]
        kind = setting("auth_type", "AZURE_STORAGE_AUTH_TYPE") or "key"
        client_id = setting("client_id", "AZURE_STORAGE_CLIENT_ID")
        if kind == "key" and (key := setting("account_key", "AZURE_STORAGE_KEY")):
            keys: Any = {"account_name": account, "account_key": key}
        elif kind == "managed_identity" or client_id:
            keys = ManagedIdentityCredential(client_id=client_id)
        else:
            keys = DefaultAzureCredential()
        url = os.environ.get("AZURE_STORAGE_ENDPOINT") or f"https://{account}.blob.core.windows.net"
        self._container = ContainerClient(url, path["container"], keys)

    def folders(self, prefix: str) -> Iterator[str]:
        return (each.name for each in self._container.walk_blobs(prefix) if each.name[-1] == "/")

    def objects(self, prefix: str) -> Iterator[Stamp]:
        for blob in self._container.list_blobs(prefix):
            yield Stamp(blob.name, blob.size, blob.etag, blob.last_modified.timestamp())

    def download(self, key: str, file: BinaryIO) -> None:
        self._container.download_blob(key).readinto(file)


def connect(location: str) -> tuple[S3 | Gcs | Azure, str]:
    """A client for the bucket, and the prefix of the repository's keys."""
    for vendor in (S3, Gcs, Azure):
        if path := re.fullmatch(vendor.PATH + "(?P<prefix>/.*|)", location):
            prefix = "".join(part + "/" for part in path["prefix"].split("/") if part)
            return vendor(path, _from_credential_file(location)), prefix
    raise invalid(
        f"the model repository '{location}' must have one of the forms s3://BUCKET/PATH, "
        "s3://[https://]HOST:PORT/BUCKET/PATH, gs://BUCKET/PATH or as://ACCOUNT/CONTAINER/PATH"
    )


def _from_credential_file(location: str) -> Any:
    """The entry whose name is the longest prefix of the location."""
    path = os.environ.get("TRITON_CLOUD_CREDENTIAL_PATH")
    if not path:
        return None
    try:
        entries = json.loads(Path(path).read_bytes()).get(location.partition(":")[0], {})
    except (OSError, ValueError, AttributeError) as error:
        raise invalid(f"cannot read TRITON_CLOUD_CREDENTIAL_PATH ({path}): {error}") from None
    return entries.get(max(filter(location.startswith, entries), key=len, default=""))


def _is_on(variable: str) -> bool:
    return BOOLEANS.get(os.environ.get(variable, "").lower(), False)
