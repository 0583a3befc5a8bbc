"""Models by name, at a URL or in a file: where they are looked for, and which code they may import."""

import functools
import hashlib
import http.server
import threading

import attrs
import huggingface_hub
import numpy as np
import pytest

import stepcell
from stepcell import DenoisingConfig, InputError, resolve
from stepcell.trainers import models as listing
from stepcell.trainers.configs.storing import storable
from stepcell.weights import catalog, sources
from stepcell.weights.model_file import ModelFile

CONTENT = b"weights" * 100
CODE = """
import pathlib
from mindspore import nn

pathlib.Path(__file__).with_name("imported").touch()

class Net(nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 1)
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and its address on loopback."""
    monkeypatch.setenv("STEPCELL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("STEPCELL_MODELS", raising=False)
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture
def named(server, monkeypatch):
    """Where the authors of the model `tiny` keep its file."""
    folder, url = server
    changes = {"url": f"{url}/t.pth", "file": "t.pth", "sha256": hashlib.sha256(CONTENT).hexdigest()}
    monkeypatch.setitem(catalog.MODELS, "tiny", attrs.evolve(catalog.MODELS["imdn-x4"], **changes))
    return folder / "t.pth"


def model_file(path, net="dncnn", trainer="stepcell.trainers.denoising:DenoisingTrainer"):
    settings = storable(DenoisingConfig(data="/their/photos"))
    settings["net"]["name"] = net
    return ModelFile("denoising", trainer, settings, {}, 1).write(
        path, {"weight": np.full((1, 1, 1, 1), 0.5, "f")}
    )


def test_a_name_is_downloaded_once_and_the_users_folder_goes_first(named, tmp_path, monkeypatch):
    named.write_bytes(CONTENT)
    cached = sources.find("tiny")
    named.rename(tmp_path / "t.pth")
    assert sources.find("tiny") == cached and cached.read_bytes() == CONTENT
    monkeypatch.setenv("STEPCELL_MODELS", str(tmp_path))
    assert sources.find("tiny") == tmp_path / "t.pth"


def test_a_named_model_that_was_changed_on_the_disk_is_refused(named, monkeypatch):
    model_file(named)
    monkeypatch.setenv("STEPCELL_MODELS", str(named.parent))
    with pytest.raises(InputError, match="is not the published file"):
        stepcell.load("tiny")


def test_a_wrong_file_from_the_hub_does_not_stay_in_its_cache(named, tmp_path, monkeypatch):
    commit, repository = "0" * 40, tmp_path / "hub/models--owner--tiny"
    link, served = repository / "snapshots" / commit / "t.pth", [CONTENT[:50], CONTENT]

    def hf_hub_download(repo, file, revision):
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            (repository / "blob").write_bytes(served.pop(0))
            link.unlink(missing_ok=True)
            link.symlink_to(repository / "blob")
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    # Its oldest versions keep a copy of that constant.
    monkeypatch.setattr("huggingface_hub.file_download.HF_HUB_CACHE", str(tmp_path / "hub"), raising=False)
    on_hub = attrs.evolve(catalog.MODELS["tiny"], url=f"hf://owner/tiny@{commit}/t.pth")
    monkeypatch.setitem(catalog.MODELS, "tiny", on_hub)
    with pytest.raises(InputError, match=r"huggingface\.co/owner/tiny/.* \(its SHA-256"):
        sources.find("tiny")
    assert sources.find("tiny").read_bytes() == CONTENT
    monkeypatch.setattr(sources, "sha256", None)  # A file that is there already is not hashed here.
    assert sources.find("tiny") == link


@pytest.mark.parametrize(("content", "cause"), [(None, "HTTP 404"), (CONTENT[:50], "SHA-256")])
def test_a_failed_download_leaves_nothing_and_says_where_to_put_the_file(named, tmp_path, content, cause):
    if content:
        named.write_bytes(content)
    with pytest.raises(
        InputError, match=rf"http://127.*/t.pth .*{cause}.*cache/models/t.pth.*STEPCELL_MODELS"
    ):
        sources.find("tiny")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_a_misspelt_name_and_a_hub_url_without_a_file_are_told():
    with pytest.raises(InputError, match=r"^--weights imdn_x4: .*Did you mean imdn-x4"):
        resolve(stepcell.EditingConfig, {"weights": "imdn_x4"}, "eval")
    with pytest.raises(InputError, match="hf://owner/repository/file"):
        sources.find("hf://owner/repository")


def test_models_lists_every_name(capsys):
    listing.models([])
    printed = capsys.readouterr().out
    assert all(name in printed and model.terms in printed for name, model in catalog.MODELS.items())


@pytest.mark.parametrize("role", ["net", "trainer"])
def test_a_downloaded_model_never_imports_code(server, tmp_path, role):
    folder, url = server
    (tmp_path / "code.py").write_text(CODE)
    model_file(folder / "m.safetensors", **{role: f"{tmp_path}/code.py:Net"})
    with pytest.raises(InputError, match=r"code\.py"):
        stepcell.load(f"{url}/m.safetensors")
    assert not (tmp_path / "imported").exists()


def test_a_downloaded_model_brings_no_data(server):
    folder, url = server
    model_file(folder / "m.safetensors")
    with pytest.raises(InputError, match="Give --data"):
        resolve(DenoisingConfig, {"weights": f"{url}/m.safetensors"}, "eval")


def test_a_model_file_has_only_cells_called(tmp_path):
    with pytest.raises(InputError, match="names the code builtins:exit"):
        stepcell.load(model_file(tmp_path / "m.safetensors", "builtins:exit"))
