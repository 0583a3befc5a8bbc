"""Opening a path or an fsspec URL, and keeping its credentials out of every message."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import fsspec

from stepcell.runtime.errors import InputError, StepcellError
from stepcell.runtime.redaction import BUCKET_LOGIN, LOGIN, redact

log = logging.getLogger(__name__)

RETRY_WAITS = (1.0, 4.0)  # seconds
Listing = dict[str, dict[str, Any]]  # fsspec's description of each file, by relative path

_ENDPOINTS = {
    "obs": ("OBS_ENDPOINT", "S3_ENDPOINT", "AWS_ENDPOINT_URL"),
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT"),  # ModelArts scripts write OBS as s3://
}
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def explain(error: BaseException, url: str) -> str:
    """A storage failure in a line that may be logged."""
    text = redact(str(error).strip().partition("\n")[0]) or type(error).__name__
    login = BUCKET_LOGIN.search(url) or LOGIN.search(url)
    for secret in (*(login.groups() if login else ()), url.partition("?")[2], *map(os.environ.get, _SECRETS)):
        if secret and len(secret) > 3:
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def open_url(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    scheme = url.partition("://")[0].lower()
    try:
        if scheme in ("s3", "obs"):
            return _open_bucket(url, scheme)
        filesystem, path = fsspec.url_to_fs(url, **(_patient() if scheme in ("http", "https") else {}))
    except (ImportError, ValueError) as error:
        fix = " Run `pip install s3fs`." if isinstance(error, ImportError) and scheme in ("s3", "obs") else ""
        raise InputError(f"{redact(url)}: cannot be opened: {explain(error, url)}.{fix}") from None
    return filesystem, path


@contextmanager
def as_input_error(url: str, what: str) -> Iterator[None]:
    """Turns whatever a storage's client raises into a message that says `what` happened to `url`."""
    try:
        yield
    except StepcellError:
        raise
    except Exception as error:  # without its cause, whose text may hold credentials
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else explain(error, url)
        raise InputError(
            f"{redact(url)}: {what}: {cause}. Check the URL, endpoint and credentials."
        ) from None


def retry(action: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call `action`, and again after each of RETRY_WAITS while it fails."""
    for wait in (*RETRY_WAITS, None):
        try:
            action(*args, **kwargs)
            return
        except Exception as error:
            if wait is None or isinstance(error, StepcellError):
                raise
            log.info("A transfer failed (%s); trying again in %g s.", type(error).__name__, wait)
            time.sleep(wait)


def list_files(filesystem: Any, root: str) -> Listing:
    """All finished files below `root`, sorted."""
    found = sorted(filesystem.find(root, detail=True).items())
    # Consoles mark a folder with an empty object whose name ends in a slash.
    names = ((path.removeprefix(root).lstrip("/"), info) for path, info in found if not path.endswith("/"))
    return {name: info for name, info in names if name and not name.endswith(".partial")}


def _patient() -> dict[str, Any]:
    """aiohttp gives a whole download five minutes. Here only a silence of that length ends it."""
    import aiohttp  # slow to import

    return {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=300)}}


def _open_bucket(url: str, scheme: str) -> tuple[Any, str]:
    # Other hosts write to the bucket, so no listing may be remembered.
    options: dict[str, Any] = {"use_listings_cache": False, "config_kwargs": {"retries": {"max_attempts": 1}}}
    if login := BUCKET_LOGIN.search(url):
        options.update(key=unquote(login[1]), secret=unquote(login[2]))
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS[scheme])), None)
    if endpoint is None and scheme == "obs":  # or the request, and its key, would go to Amazon
        raise InputError(
            f"{redact(url)}: set OBS_ENDPOINT to your region's, such as obs.cn-north-4.myhuaweicloud.com."
        )
    if endpoint is not None:
        from botocore.config import Config

        protocol = "http" if os.environ.get("S3_USE_HTTPS") == "0" else "https"
        options["endpoint_url"] = endpoint if "://" in endpoint else f"{protocol}://{endpoint}"
        # OBS wants the bucket in the host name, and does not know the checksums that botocore 1.36 added.
        if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
            options["config_kwargs"]["request_checksum_calculation"] = "when_required"
        if "://obs." in options["endpoint_url"]:
            options["config_kwargs"]["s3"] = {"addressing_style": "virtual"}
    return fsspec.filesystem("s3", **options), BUCKET_LOGIN.sub("", url).partition("://")[2].rstrip("/")
