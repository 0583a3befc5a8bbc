"""Where the file of `--weights` is: at a path, at a URL, on the Hugging Face hub, or under a model's name."""

import difflib
import hashlib
import logging
import os
import re
import sys
from pathlib import Path

from stepcell.runtime.errors import InputError, StepcellError
from stepcell.runtime.io.downloads import http_cause, into_cache, retried
from stepcell.runtime.io.files import sha256
from stepcell.runtime.io.remote import explain, is_local, redact
from stepcell.runtime.io.storage import fetch
from stepcell.weights.catalog import MODELS, Model
from stepcell.weights.formats.reading import read_foreign

log = logging.getLogger(__name__)

_HUB_URL = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")
_ONNX = b"\x08"  # the tag of its first field, the version


def is_name(spec: str) -> bool:
    """A file that is called as a model is goes first."""
    return spec in MODELS and not Path(spec).is_file()


def is_downloaded(spec: str) -> bool:
    return is_name(spec) or not is_local(spec)


def find(spec: str) -> Path:
    """The local file, fetched if need be."""
    if is_name(spec):
        return _named(spec, MODELS[spec])
    if spec.startswith(("hf://", "http://", "https://")):
        # The query may choose the file, and may be a secret: only its hash is stored.
        folder = cache() / hashlib.sha256(spec.encode()).hexdigest()[:24]
        name = redact(spec).rpartition("/")[2] or "weights"
        return _download(spec, folder / name, None, "Check the address, or try again later.")
    path = Path(spec.removeprefix("file://")).expanduser() if is_local(spec) else fetch(spec)
    if path.is_dir():
        raise InputError(f"{spec}: is not a file. Name a file in it, such as {path / 'best.safetensors'}.")
    if not path.is_file():
        near = difflib.get_close_matches(spec.lower(), MODELS, 1)
        fix = f"Did you mean {near[0]}?" if near else "Check the path; `models` lists the names."
        raise InputError(f"{spec}: is not a file, nor a published model's name. {fix}")
    return path


def address(url: str) -> str:
    """Where a browser finds the file."""
    if hub := _HUB_URL.fullmatch(url):
        return f"https://huggingface.co/{hub['repo']}/resolve/{hub['revision'] or 'main'}/{hub['file']}"
    return redact(url)


def cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepcell"
    return Path(os.environ.get("STEPCELL_CACHE") or home) / "models"


def _named(name: str, model: Model) -> Path:
    folder = os.environ.get("STEPCELL_MODELS")
    own = Path(folder).expanduser() / model.file if folder else None
    if own and own.is_file():
        path = own
    else:
        place = own or f"{cache() / model.file}, or into a folder that STEPCELL_MODELS names"
        path = _download(model.url, cache() / model.file, model.sha256, f"Put that file at {place}.")
    if sha256(path) != model.sha256:
        raise InputError(
            f"{name}: {path} is not the published file, as its SHA-256 differs. "
            f"Replace it with {address(model.url)}, or give its path to use it as it is."
        )
    return path


def _download(url: str, target: Path, checksum: str | None, fix: str) -> Path:
    """Both libraries write under another name and then rename, and keep what they have fetched."""
    hub = _HUB_URL.fullmatch(url)
    if url.startswith("hf://") and not hub:
        raise InputError(f"{url}: name a file, as hf://owner/repository/file.")
    try:
        if hub and not target.is_file():
            return _from_hub(hub)
        with into_cache(url, cache()):
            return _from_web(url, target, checksum)
    except StepcellError:
        raise
    except Exception as error:  # both let their HTTP library's own errors through
        raise InputError(f"{address(url)} cannot be downloaded ({_cause(error, url)}). {fix}") from None


def _from_hub(hub: re.Match[str]) -> Path:
    from huggingface_hub import constants, hf_hub_download  # slow to import, and most commands do without

    with into_cache(address(hub[0]), Path(constants.HF_HUB_CACHE), "HF_HOME"):
        return Path(retried(hf_hub_download, hub["repo"], hub["file"], revision=hub["revision"]))


def _from_web(url: str, target: Path, checksum: str | None) -> Path:
    import pooch

    def download(url: str, partial: str, owner: object) -> None:
        log.warning("Downloading %s", redact(url))
        retried(pooch.HTTPDownloader(progressbar=sys.stderr.isatty()), url, partial, owner)
        if not checksum:
            _require_model(Path(partial), url)

    pooch.get_logger().setLevel(logging.WARNING)  # It would print a signed URL whole.
    return Path(pooch.retrieve(url, checksum, target.name, target.parent, downloader=download))


def _require_model(download: Path, url: str) -> None:
    """Servers answer with a login page and status 200. Whatever passes here stays in the cache for good."""
    with download.open("rb") as file:
        is_onnx = file.read(1) == _ONNX
    try:
        read_foreign(download)
    except InputError as error:
        if not is_onnx:
            raise InputError(str(error).replace(str(download), redact(url))) from None


def _cause(error: Exception, url: str) -> str:
    if "SHA256" in str(error):
        return "its SHA-256 is not the published one"
    return http_cause(error) or (
        explain(error, url) if getattr(error, "filename", None) else type(error).__name__
    )
