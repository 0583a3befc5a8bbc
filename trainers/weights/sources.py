"""Where the file of `--weights` is: at a path, at a URL, on the Hugging Face hub, or under a model's name."""

import difflib
import hashlib
import logging
import os
import re
import sys
from pathlib import Path

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.files import sha256
from stepcell.runtime.io.remote import explain, is_local, redact
from stepcell.runtime.io.storage import fetch
from stepcell.trainers.weights.catalog import MODELS, Model

log = logging.getLogger(__name__)

_HUB_URL = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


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
        folder = cache() / hashlib.sha256(redact(spec).encode()).hexdigest()[:16]
        return _download(
            spec, folder / (redact(spec).rpartition("/")[2] or "weights"), None, "Check the address."
        )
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
            from huggingface_hub import hf_hub_download  # slow to import, and most commands do without

            return Path(hf_hub_download(hub["repo"], hub["file"], revision=hub["revision"]))
        import pooch

        def download(url: str, partial: str, owner: object) -> None:
            log.warning("Downloading %s", redact(url))
            pooch.HTTPDownloader(progressbar=sys.stderr.isatty())(url, partial, owner)

        pooch.get_logger().setLevel(logging.WARNING)  # It would print a signed URL whole.
        return Path(pooch.retrieve(url, checksum, target.name, target.parent, downloader=download))
    except Exception as error:  # both let their HTTP library's own errors through
        cause = "its SHA-256 is not the published one" if "SHA256" in str(error) else _cause(error, url)
        raise InputError(f"{address(url)} cannot be downloaded ({cause}). {fix}") from None


def _cause(error: Exception, url: str) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status:
        return f"HTTP {status}"
    return explain(error, url) if getattr(error, "filename", None) else type(error).__name__
