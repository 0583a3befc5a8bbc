"""Credentials stay out of all that is stored or logged, and paths out of all that is made to be shared."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

# A secret key may hold a slash, which a URL parser would take for the start of the path. So a colon
# starts a secret, unless it is that of a port; and a bucket has no port. `Path` leaves one slash of a URL's two.
LOGIN = re.compile(
    r"(?:(?<=://)|(?<=http:/)|(?<=https:/))([^/:@\s]+)(?::(?!\d+/)([^@\s]*(?:@[^/@\s]*)*))?@",
)
BUCKET_LOGIN = re.compile(
    r"(?:(?<=s3://)|(?<=obs://)|(?<=s3:/)|(?<=obs:/))([^/:@\s]+):([^@\s]*(?:@[^/@\s]*)*)@"
)
_QUERY = re.compile(r"((?:://|https?:/)[^?\s]*)\?[^\s'\"]*?(?=[:,;.]\s|[\s'\"]|$)")
_SECRET_NAME = re.compile(
    r"(.*_)?(secret|password|(api|access|secret)_?key|(api|auth|access|hf|hub|session)_token)", re.I
)
_PLACE = re.compile(r"(?<![\w.:/])(?:\w+://|~/|(/[^\s/]+)/)[^\s'\",;)]+")


def redact(text: str) -> str:
    """A URL, or a text with URLs, without logins and queries, which sign a URL. A local path stays."""
    return _QUERY.sub(r"\1", LOGIN.sub("", BUCKET_LOGIN.sub("", text)))


def redacted(value: Any) -> Any:
    """Nested values with every text redacted, and without the entries that are named as secrets."""
    return _with_texts(value, redact)


def anonymous(value: Any) -> Any:
    """As `redacted`, and with only the last name of each URL and of each path of this machine."""
    return _with_texts(value, lambda text: _without_places(redact(text)))


def _without_places(text: str) -> str:
    def last_name(place: re.Match[str], whole: str = "") -> str:
        is_place = not place[1] or os.access(place[1], os.F_OK)  # Open Images has the class /m/01g317.
        return (whole or place[0]).rstrip("/").rpartition("/")[2] if is_place else whole or place[0]

    # Only a path that is the whole text can be followed beyond a space.
    return last_name(found, text) if (found := _PLACE.match(text)) else _PLACE.sub(last_name, text)


def _is_secret(name: str, value: Any) -> bool:
    """Whether a setting holds a secret. A short `token` is a network's, such as "cls"."""
    if not (isinstance(value, str) and value):
        return False
    return bool(_SECRET_NAME.fullmatch(name)) or (name == "token" and len(value) >= 12)


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if getattr(getattr(value, "dtype", None), "kind", "") in ("U", "O"):  # NumPy's texts
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return change(str(os.fspath(value)))
    if isinstance(value, Mapping):
        return {
            _with_texts(name, change): _with_texts(item, change)
            for name, item in value.items()
            if not _is_secret(str(name), item)
        }
    if isinstance(value, list | tuple):
        items = [_with_texts(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
