"""What all downloads share: which failures are tried again, and which are the cache's and not the server's."""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from stepcell.runtime.errors import RunError, StepcellError
from stepcell.runtime.io import remote

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_WEB_PAGE = re.compile(
    rb"(?is)(\xef\xbb\xbf)?\s*(<(\?xml|!--)[^>]*>\s*)*<(!doctype\s+html|html|head|body|script)\b"
)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_BUSY = (408, 429)  # the server gave up waiting, or asks for fewer requests


def retried(action: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `action`, and again after each of `RETRY_WAITS` while it fails in a way that may pass."""
    for wait in remote.RETRY_WAITS:
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if not _may_pass(error):
                raise
            log.info("A download failed (%s); trying again in %g s.", http_cause(error) or "cut off", wait)
            time.sleep(wait)
    return action(*args, **kwargs)


@contextmanager
def into_cache(name: str, cache: Path, variable: str = "STEPCELL_CACHE") -> Iterator[None]:
    """Tell a disk that is full apart from a source that fails, whatever library reports it."""
    try:
        yield
    except Exception as error:
        if not _disk_is_full(error):
            raise
        raise RunError(
            f"{remote.redact(name)}: the disk of the cache, {cache}, is full. "
            f"Free some space, or move the cache with {variable}."
        ) from None


def http_cause(error: BaseException) -> str | None:
    """Such as "HTTP 503". fsspec and the Hugging Face hub report any status as a missing file."""
    return f"HTTP {status}" if (status := _status(error)) else None


def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_WEB_PAGE.match(file.read(4096)))


def _may_pass(error: Exception) -> bool:
    import aiohttp  # slow to import, and only a failure needs it

    if isinstance(error, StepcellError) or _disk_is_full(error):
        return False
    if status := _status(error):
        return status >= 500 or status in _BUSY
    if any(isinstance(cause, aiohttp.ClientConnectionError) for cause in _causes(error)):
        return True
    return not isinstance(error, FileNotFoundError | PermissionError | ValueError)


def _status(error: BaseException) -> int | None:
    for cause in _causes(error):
        of_aiohttp = getattr(cause, "status", None)
        if status := of_aiohttp or getattr(getattr(cause, "response", None), "status_code", None):
            return int(status)
    return None


def _disk_is_full(error: BaseException) -> bool:
    return any(isinstance(cause, OSError) and cause.errno in _NO_ROOM for cause in _causes(error))


def _causes(error: BaseException) -> list[BaseException]:
    """`error`, and those that led to it."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes
