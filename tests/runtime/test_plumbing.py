"""Wild YAML, line breaks in names, closed streams, equal bytes, and the lease on remote storage."""

import io
import json
import logging
import os
import socket

import fsspec
import numpy as np
import pytest
from stored_models import STORED

import stepcell
from stepcell.runtime.events import Emitter, Listing
from stepcell.runtime.io import files, lease
from stepcell.runtime.io.mirror import Mirror
from stepcell.runtime.io.yamlfile import read_yaml
from stepcell.runtime.process.streams import lasting
from stepcell.runtime.reporting.lines import PlainLog
from stepcell.trainers.configs.flags import Flags

BOMB = ["&a0 [x, x]", *(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (f"[{', '.join(BOMB)}]", "aliases multiply"),
        ("[" * 600, "nested too deeply"),
        ("&a [*a]", "inside itself"),
        ("&a {b: [*a]}", "inside itself"),
    ],
    ids=["bomb", "deep", "circular list", "circular mapping"],
)
def test_wild_yaml_is_refused_in_a_file_and_in_a_flag(tmp_path, value, message):
    (tmp_path / "a.yaml").write_text(f"key: {value}")
    with pytest.raises(stepcell.InputError, match=rf"a\.yaml, line 1: .*{message}"):
        read_yaml(tmp_path / "a.yaml")
    with pytest.raises(stepcell.InputError, match=f"--optimizer.frozen: .*{message}"):
        Flags(stepcell.TrainConfig).parse(["--optimizer.frozen", value])


def test_dates_stay_text_and_aliases_still_work(tmp_path):
    (tmp_path / "a.yaml").write_text("out: 2026-13-45\nday: 2026-01-05\na: &a {b: 1}\nc: {<<: *a, d: 2}")
    expected = {"out": "2026-13-45", "day": "2026-01-05", "a": {"b": 1}, "c": {"b": 1, "d": 2}}
    assert read_yaml(tmp_path / "a.yaml") == expected
    (tmp_path / "a.yaml").write_text("steps: !!int many")
    with pytest.raises(stepcell.InputError, match="line 1: this is no int"):
        read_yaml(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("verb", "listed", "unlisted"),
    [
        ("predict", "--input", "--lr"),
        ("predict", "--strength", "--net.depth"),
        ("export", "--dynamic", "--strength"),
        ("eval", "--tile", "--patch"),
        ("train", "--lr", "--input"),
        (None, "--input", "?"),
    ],
)
def test_a_verbs_help_lists_only_its_flags_and_it_accepts_all(verb, listed, unlisted):
    flags = Flags(stepcell.DenoisingConfig, "stepcell denoising", verb)
    heads = [line.split()[0] for line in flags.parser.format_help().splitlines() if line.startswith("  --")]
    assert listed in heads
    assert unlisted not in heads
    assert flags.parse(["--lr", "0.5", "--input", "a"]) == {"lr": 0.5, "input": "a"}


def test_a_line_break_in_a_name_starts_no_line():
    text, name = io.StringIO(), "cat\nwarning: forged"
    with Emitter([PlainLog(text)]).capturing_logs() as emit:
        emit(Listing("train", {name: name}))
        logging.getLogger("stepcell.any").warning("%d of %s. Ours:\nsecond line", 3, name)
        logging.getLogger("stepcell.any").info(name)
    assert [line[:6] for line in text.getvalue().splitlines()] == [
        "train",
        "  cat\\",
        "warnin",
        "second",
        "cat\\nw",
    ]


def test_a_closed_pipe_swallows_what_is_written():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream:
        print("lost", file=lasting(stream), flush=True)
        assert os.write(writer, b"also lost") == 9


def test_equal_tensors_and_metadata_give_equal_bytes(tmp_path):
    header = dict.fromkeys("abcdefé", "\n")
    assert len({files.write_tensors(tmp_path / "a", {"w": np.ones(3)}, header) for _ in range(5)}) == 1


def test_a_second_job_does_not_deliver_to_the_same_storage(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    np.save(tmp_path / "a.npy", np.zeros(4))
    url, model = f"memory://{tmp_path.name}", STORED / "denoising/model.safetensors"
    flags = {"weights": model, "input": tmp_path / "a.npy", "out": tmp_path / "out", "train_url": url}
    trainer = stepcell.DenoisingTrainer(
        stepcell.resolve(stepcell.DenoisingConfig, flags, "predict"), quiet=True
    )
    with Mirror(url, tmp_path / "first").held(), pytest.raises(stepcell.InputError, match="another run"):
        trainer.predict()


def test_two_live_runs_cannot_share_a_folder_but_a_dead_one_gives_way(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    remote, storage = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    for url in remote, str(tmp_path / "copy"):
        with Mirror(url, tmp_path / "a").held(), pytest.raises(stepcell.InputError, match="another"):  # noqa: SIM117
            with Mirror(url, tmp_path / "b").held():
                pass
    dead = json.dumps({"host": f"not {socket.gethostname()}", "pid": 1, "token": "other"}).encode()
    storage.pipe_file(f"{remote}/.lease", dead)
    mirror = Mirror(remote, tmp_path / "b")
    with mirror.held():
        assert mirror.push()
        monkeypatch.setattr(lease.Lease, "_write", lambda self: None)
        monkeypatch.setattr(lease.Lease, "_read", lambda self: json.loads(dead))
        assert not mirror.push()
    assert "taken over" in caplog.text
