"""Opening a path or an fsspec URL, retrying its requests, and keeping its credentials out of every message."""

import errno
import logging
import os
import string
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import fsspec

from stepcell.runtime.errors import InputError, StepcellError
from stepcell.runtime.redaction import BUCKET_LOGIN, LOGIN, redact

log = logging.getLogger(__name__)

RETRY_WAITS = (1.0, 4.0)  # seconds
Listing = dict[str, dict[str, Any]]  # fsspec's description of each file, by relative path
T = TypeVar("T")

_ENDPOINTS = {
    "obs": ("OBS_ENDPOINT", "S3_ENDPOINT", "AWS_ENDPOINT_URL"),
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT"),  # ModelArts scripts write OBS as s3://
}
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_BUSY = (408, 429)  # the server gave up waiting, or asks for fewer requests


def explain(error: BaseException, url: str) -> str:
    """A storage failure in a line that may be logged."""
    if status := http_status(error):
        return f"HTTP {status}"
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
        filesystem, path = fsspec.url_to_fs(
            url, **(_http_options(url) if scheme in ("http", "https") else {})
        )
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
        is_missing = isinstance(error, FileNotFoundError) and not http_status(error)
        cause = "it does not exist" if is_missing else explain(error, url)
        raise InputError(
            f"{redact(url)}: {what}: {cause}. Check the URL, endpoint and credentials, or try again later."
        ) from None


def retried(action: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `action`, and again after each of `RETRY_WAITS` while its failure may be transient."""
    for wait in RETRY_WAITS:
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if not _is_transient(error):
                raise
            cause = f"HTTP {status}" if (status := http_status(error)) else type(error).__name__
            log.info("A transfer failed (%s); trying again in %g s.", cause, wait)
            time.sleep(wait)
    return action(*args, **kwargs)


def http_status(error: BaseException) -> int | None:
    """The HTTP status behind a failure. fsspec and the Hugging Face hub report any status as a missing file."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            return status
    return None


def is_disk_full(error: BaseException) -> bool:
    return any(getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for cause in _causes(error))


def list_files(filesystem: Any, root: str) -> Listing:
    """All finished files below `root`, sorted."""
    found = sorted(filesystem.find(root, detail=True).items())
    # Consoles mark a folder with an empty object whose name ends in a slash.
    names = ((path.removeprefix(root).lstrip("/"), info) for path, info in found if not path.endswith("/"))
    return {name: info for name, info in names if name and not name.endswith(".partial")}


def _is_transient(error: Exception) -> bool:
    import aiohttp  # slow to import, and only a failure needs it

    if isinstance(error, StepcellError) or is_disk_full(error):
        return False
    if status := http_status(error):
        return status >= 500 or status in _BUSY
    if any(isinstance(cause, aiohttp.ClientConnectionError) for cause in _causes(error)):
        return True
    return not isinstance(error, FileNotFoundError | PermissionError | ValueError)


def _causes(error: BaseException) -> list[BaseException]:
    """`error`, and the exceptions that led to it."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def _http_options(url: str) -> dict[str, Any]:
    import aiohttp  # slow to import

    session = {
        # aiohttp gives a whole download five minutes. Here only a silence of that length ends it.
        "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=300),
        "trust_env": True,  # HTTPS_PROXY and the like
        "raise_for_status": True,  # or fsspec would drop the status 404
        "requote_redirect_url": False,
    }
    # Quoting a link anew can break its signature, so only one with spaces or the like is quoted.
    return {"client_kwargs": session, "encoded": quote(url, safe=string.punctuation) == url}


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
