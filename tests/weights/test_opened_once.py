import hashlib
import shutil

import pytest
from stored_models import STORED

import stepcell
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.published import state_dict


@pytest.mark.parametrize("published", [False, True])
def test_load_reads_and_hashes_its_file_once(tmp_path, monkeypatch, published):
    if published:
        config = stepcell.EditingConfig(net={"name": "imdn", "width": 16, "residual": False})
        file = write_pytorch(
            tmp_path / "m.pth", state_dict(stepcell.EditingTrainer(config).build_network(), config)[1]
        )
    else:
        file = shutil.copyfile(STORED / "editing/model.safetensors", tmp_path / "m.safetensors")
    opened, hashed, path_open, sha256 = [], [], type(file).open, hashlib.sha256
    monkeypatch.setattr(
        type(file), "open", lambda path, *a, **k: opened.append(path) or path_open(path, *a, **k)
    )
    monkeypatch.setattr(hashlib, "sha256", lambda data=b"": hashed.append(data) or sha256(data))
    stepcell.load(file, fast_kernels=False)
    assert (opened.count(file), len(hashed)) == (1, 1)
