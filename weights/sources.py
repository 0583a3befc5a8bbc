"""Where the file of `--weights` is: at a path, at a URL, on the Hugging Face hub, or under a model's name."""

import difflib
import hashlib
import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stepcell.runtime.errors import InputError, StepcellError
from stepcell.runtime.io.cache import cache_folder
from stepcell.runtime.io.downloads import Progress, download, locked, reporting_full_disk
from stepcell.runtime.io.files import sha256
from stepcell.runtime.io.remote import explain, is_local, open_url, retried
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.redaction import redact
from stepcell.weights.catalog import MODELS, Model
from stepcell.weights.formats.reading import is_onnx, read_foreign

_HUB_URL = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")
# A run repeats only if its backbone does. Other names follow the hub's main branch.
_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}
_HUB_NAME = re.compile(
    r"\w[\w.-]*/\w[\w.-]*(?<!\.npz)(?<!\.ckpt)(?<!\.pth)(?<!\.pt)(?<!\.bin)(?<!\.safetensors)(?<!\.onnx)"
)


def is_name(spec: str) -> bool:
    """Whether `spec` names a published model. A local file of that name goes first."""
    return spec in MODELS and not Path(spec).is_file()


def is_downloaded(spec: str) -> bool:
    return is_name(spec) or not is_local(spec)


def find(spec: str) -> Path:
    """The local file, downloaded if need be. A named model's SHA-256 is checked only as it is downloaded."""
    if is_name(spec):
        return _published(MODELS[spec])
    if spec.startswith(("hf://", "http://", "https://")):
        # The query may choose the file, and may be a secret: only its hash is stored.
        folder = cache_folder("models") / hashlib.sha256(spec.encode()).hexdigest()[:24]
        name = redact(spec).rpartition("/")[2] or "weights"
        return _downloaded(spec, folder / name, None, "Check the address, or try again later.")
    path = Path(spec.removeprefix("file://")).expanduser() if is_local(spec) else fetch(spec)
    if path.is_dir():
        raise InputError(f"{spec}: is not a file. Name a file in it, such as {path / 'best.safetensors'}.")
    if not path.is_file():
        near = difflib.get_close_matches(spec.lower(), MODELS, 1)
        fix = f"Did you mean {near[0]}?" if near else "Check the path; `models` lists the names."
        raise InputError(f"{spec}: is not a file, nor a published model's name. {fix}")
    return path


def backbone_file(source: str) -> str:
    """A hub's name and a folder stand for the `model.safetensors` in them."""
    path = Path(source).expanduser()
    if not path.exists() and _HUB_NAME.fullmatch(source):
        return f"hf://{source}@{_REVISIONS.get(source, 'main')}/model.safetensors"
    return str(path / "model.safetensors") if path.is_dir() else source


def address(url: str) -> str:
    """The address at which a browser finds the file of `url`."""
    if hub := _HUB_URL.fullmatch(url):
        return f"https://huggingface.co/{hub['repo']}/resolve/{hub['revision'] or 'main'}/{hub['file']}"
    return redact(url)


def _published(model: Model) -> Path:
    folder, target = os.environ.get("STEPCELL_MODELS"), cache_folder("models") / model.file
    own = Path(folder).expanduser() / model.file if folder else None
    if own and own.is_file():
        return own
    place = own or f"{target}, or into a folder that STEPCELL_MODELS names"
    return _downloaded(model.url, target, model.sha256, f"Put that file at {place}.")


def _downloaded(url: str, target: Path, checksum: str | None, fix: str) -> Path:
    """The cached copy of `url`: at `target`, or for the hub in the hub's own cache."""
    hub = _HUB_URL.fullmatch(url)
    if url.startswith("hf://") and not hub:
        raise InputError(f"{url}: name a file, as hf://owner/repository/file.")
    if target.is_file():
        return target
    try:
        if hub:
            return _from_hub(hub, checksum)
        check = partial(_require_checksum, checksum) if checksum else partial(_require_model, url)
        return _from_web(url, target, check)
    except StepcellError:
        raise
    except Exception as error:  # Each HTTP client has its own kinds.
        raise InputError(f"{address(url)} cannot be downloaded ({explain(error, url)}). {fix}") from None


def _from_web(url: str, target: Path, check: Callable[[Path], None]) -> Path:
    with reporting_full_disk(url, cache_folder("models")), locked(target, url):
        if not target.is_file():
            # As a warning, it also shows before a command has set up its listeners.
            download(*open_url(url), target, Progress("Downloading", url, logging.WARNING), check)
    return target


def _from_hub(hub: re.Match[str], checksum: str | None) -> Path:
    """The hub's own client knows the user's login, follows a branch, and shares its files with other programs."""
    import huggingface_hub  # slow to import, and most commands do without

    file, revision = (hub["repo"], hub["file"]), hub["revision"]
    is_cached = isinstance(huggingface_hub.try_to_load_from_cache(*file, revision=revision), str)
    with reporting_full_disk(address(hub[0]), Path(huggingface_hub.constants.HF_HUB_CACHE), "HF_HOME"):
        path = Path(retried(huggingface_hub.hf_hub_download, *file, revision=revision))
    if checksum and not is_cached:
        try:
            _require_checksum(checksum, path)
        except ValueError:
            path.resolve().unlink()  # The client keeps the content under another name, and links to it.
            raise
    return path


def _require_checksum(checksum: str, file: Path) -> None:
    if sha256(file) != checksum:
        raise ValueError("its SHA-256 is not the published one")


def _require_model(url: str, file: Path) -> None:
    """Servers answer with a login page and status 200. Whatever passes here stays in the cache for good."""
    with file.open("rb") as stream:
        is_graph = is_onnx(stream.read(8))
    try:
        read_foreign(file)
    except InputError as error:
        if not is_graph:
            raise InputError(str(error).replace(str(file), redact(url))) from None
