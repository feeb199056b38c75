"""Turns Triton's cloud paths and credential settings into obstore clients."""

import json
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from obstore.store import AzureStore, GCSStore, S3Store

from tritoncore.errors import invalid

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

Bucket: TypeAlias = S3Store | GCSStore | AzureStore

_S3 = re.compile(
    r"s3://(?:(?P<scheme>https?://)?(?P<host>[^/]+:\d+)/)?(?P<bucket>[^/:]+)(?:/(?P<prefix>.*))?"
)
_GCS = re.compile(r"gs://(?P<bucket>[^/]+)(?:/(?P<prefix>.*))?")
_AZURE = re.compile(r"as://(?P<account>[^/]+)/(?P<container>[^/]+)(?:/(?P<prefix>.*))?")
_RETRY: "RetryConfig" = {"max_retries": 3, "retry_timeout": timedelta(minutes=1)}


def connect(location: str) -> Bucket:
    """A client whose root is the repository. No request is made yet."""
    credentials = _from_credential_file(location)
    if path := _S3.fullmatch(location):
        return _s3(path, credentials or {})
    if path := _GCS.fullmatch(location):
        return _gcs(path, credentials or "")
    if path := _AZURE.fullmatch(location):
        return _azure(path, credentials or {})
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


def _s3(path: re.Match[str], given: dict[str, str]) -> S3Store:
    """What is not given here, obstore takes from the AWS_* variables or the machine's role."""
    endpoint = f"{path['scheme'] or 'http://'}{path['host']}" if path["host"] else None
    options = _filled(
        endpoint=endpoint,
        region=given.get("region"),
        access_key_id=given.get("key_id"),
        secret_access_key=given.get("secret_key"),
        session_token=given.get("session_token"),
    )
    profile = given.get("profile")
    if not given.get("key_id") and (profile or _relies_on_aws_files()):
        import botocore.session
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = botocore.session.Session(profile=profile or None)
        options["credential_provider"] = Boto3CredentialProvider(session)
        options = _filled(region=session.get_config_variable("region")) | options
    endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT")
    return S3Store(path["bucket"], **_common(path, endpoint), **options)


def _relies_on_aws_files() -> bool:
    """Whether credentials are to come from what `aws configure` wrote."""
    if os.environ.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}:
        return False
    file = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    return "AWS_PROFILE" in os.environ or Path(file).expanduser().is_file()


def _gcs(path: re.Match[str], key_file: str) -> GCSStore:
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    if emulator and "://" not in emulator:
        emulator = "http://" + emulator
    options = _filled(
        application_credentials=key_file, base_url=emulator, skip_signature=bool(emulator)
    )
    return GCSStore(path["bucket"], **_common(path, emulator), **options)


def _azure(path: re.Match[str], given: dict[str, str]) -> AzureStore:
    def setting(key: str, variable: str) -> str | None:
        return given.get(key) if given else os.environ.get(variable)

    by_key = (setting("auth_type", "AZURE_STORAGE_AUTH_TYPE") or "key") == "key"
    account = path["account"].removesuffix(".blob.core.windows.net")
    options = _filled(
        account_name=setting("account_str", "AZURE_STORAGE_ACCOUNT") or account,
        account_key=setting("account_key", "AZURE_STORAGE_KEY") if by_key else None,
        client_id=setting("client_id", "AZURE_STORAGE_CLIENT_ID"),
    )
    endpoint = os.environ.get("AZURE_STORAGE_ENDPOINT")
    return AzureStore(path["container"], **_common(path, endpoint), **options)


def _common(path: re.Match[str], endpoint: str | None) -> dict[str, Any]:
    # The default allows 30 seconds for a whole file. Only a stall should end a download.
    client: ClientConfig = {
        "timeout": timedelta(days=1),
        "read_timeout": timedelta(seconds=30),
        "allow_http": (endpoint or "").startswith("http://"),
    }
    prefix = "/".join(filter(None, (path["prefix"] or "").split("/")))
    return _filled(prefix=prefix, client_options=client, retry_config=_RETRY)


def _filled(**options: object) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value}
