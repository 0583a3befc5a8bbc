"""Fetching data and mirroring runs, against moto's S3 server on loopback."""

import io
import json
import logging
import os
import shutil
import signal
import subprocess
import tarfile
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import botocore.config
import pytest
from commands import command, stepcell
from s3_server import s3_on_loopback

from stepcell.datasets.imaging.photos import train_photos
from stepcell.runtime.errors import InputError
from stepcell.runtime.io import archives, remote
from stepcell.runtime.io.mirror import Mirror
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.redaction import redact

FILES = {"a [1].png": b"a", "sub/é.png": b"b"}


@pytest.fixture(scope="module")
def s3():
    with s3_on_loopback() as client:
        yield client


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.mkdir(name)
    return name


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPCELL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "RETRY_WAITS", (0, 0))
    return tmp_path / "cache" / "data"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    """A text value is the target of a symbolic link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def fetch_archive(tmp_path, name, content):
    return fetch(str(write(tmp_path, {name: content}) / name))


def checkpoint(step):
    return {
        f"checkpoints/step-{step}/{name}": b"%d" % step for name in ("manifest.json", "state.safetensors")
    }


def test_local_folders_are_used_in_place(tmp_path, cache):
    assert fetch(str(tmp_path)) == fetch(f"file://{tmp_path}") == tmp_path
    assert not cache.exists()


@pytest.mark.parametrize(("name", "pack", "slash"), [("a.ZIP", zipped, "\\"), ("a.tar.gz", tarred, "/")])
def test_an_archive_is_entered_at_its_lone_folder(tmp_path, name, pack, slash):
    members = {f"top/{file}".replace("/", slash): content for file, content in FILES.items()}
    assert contents(fetch_archive(tmp_path, name, pack({**members, "__MACOSX/._top": b""}))) == FILES


@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tgz", tarred)])
def test_archives_that_escape_grow_or_break_leave_nothing(tmp_path, cache, monkeypatch, name, pack):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 3)
    monkeypatch.setattr(archives, "ANY_GROWTH_BYTES", 1000)
    for content, cause in [
        (pack({"a": b"", "../../../../escaped": b""}), "leaves its folder"),
        (pack({str(tmp_path / "escaped"): b""}), "leaves its folder"),
        (pack(dict.fromkeys("abcd", b"")), "over 3 members"),
        (pack({"zeros": bytes(2_000_000)}), "200 times its own size"),
        (pack({"noise": os.urandom(50_000)})[:30_000], "is damaged"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            fetch_archive(tmp_path, name, content)
    assert not (tmp_path / "escaped").exists()
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_links_in_a_tar_become_copies_and_never_lead_outside(tmp_path):
    private = write(tmp_path / "private", {"key": b"key"})
    members = {"a": b"a", "sub/b": "../a", "leak": str(private / "key"), "door": str(private), "door/c": b"c"}
    assert contents(fetch_archive(tmp_path, "a.tgz", tarred(members))) == {
        "a": b"a",
        "sub/b": b"a",
        "door/c": b"c",
    }
    assert contents(private) == {"key": b"key"}


def test_ranks_that_ask_together_unpack_once_and_again_after_a_change(s3, bucket, caplog):
    url = f"s3://{bucket}/data.zip"
    s3.pipe(url, zipped(FILES))
    with caplog.at_level(logging.INFO, "stepcell"), ThreadPoolExecutor(4) as pool:
        [folder] = set(pool.map(fetch, [url] * 4))
    assert contents(folder) == FILES
    assert caplog.text.count("Unpacking") == 1
    s3.pipe(url, zipped({"new": b"new"}))
    assert contents(fetch(url)) == {"new": b"new"}


def test_a_remote_folder_comes_without_the_runs_in_it(s3, bucket):
    for name, content in {**FILES, "sub/": b"", "run/.stepcell": b"", "run/samples.png": b""}.items():
        s3.call_s3("put_object", Bucket=bucket, Key=f"data/{name}", Body=content)
    assert contents(fetch(f"obs://{bucket}/data/")) == FILES
    assert fetch(f"s3://{bucket}/data/sub/é.png").read_bytes() == b"b"


def test_a_failing_file_is_retried_alone_and_the_others_are_kept(s3, bucket, monkeypatch):
    s3.pipe({f"{bucket}/data/{name}": name.encode() for name in "abcde"})
    asked, failures = [], {"a": 2, "b": 2, "e": 3}
    filesystem, _ = remote.open_url(f"s3://{bucket}")

    def get_file(source, copy, callback):
        asked.append(name := source[-1])
        s3.get_file(source, copy)
        if asked.count(name) <= failures.get(name, 0):
            os.truncate(copy, 0)
            raise ConnectionResetError

    monkeypatch.setattr(filesystem, "get_file", get_file)
    with pytest.raises(InputError, match="cannot be fetched"):
        fetch(f"s3://{bucket}/data")
    folder = fetch(f"s3://{bucket}/data")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {name: name for name in "abcde"}
    assert "".join(sorted(asked)) == "aaabbbcdeeee"


def test_s3_urls_follow_the_endpoint_of_modelarts_with_any_botocore(s3, bucket, monkeypatch):
    s3.pipe(f"{bucket}/a.txt", b"a")
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("S3_ENDPOINT", endpoint.removeprefix("http://"))
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    # Before any request, which would otherwise leave this machine.
    assert remote.open_url(f"s3://{bucket}")[0].endpoint_url == endpoint
    assert fetch(f"s3://{bucket}/a.txt").read_bytes() == b"a"
    monkeypatch.delitem(botocore.config.Config.OPTION_DEFAULTS, "request_checksum_calculation")
    assert "request_checksum_calculation" not in remote.open_url(f"obs://{bucket}")[0].config_kwargs


def test_wrong_urls_are_explained_without_credentials(s3, bucket, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=f"^s3://{bucket}/gone.zip: .*does not exist"):
        fetch(f"s3://dummy-id:dummy/secret@{bucket}/gone.zip")
    with pytest.raises(InputError, match="s3://no-bucket/run: cannot be reached"):
        Mirror("s3://no-bucket/run", tmp_path).holds_run()
    with pytest.raises(InputError, match="s3://no-bucket/run: cannot be fetched"):
        Mirror("s3://no-bucket/run", tmp_path).pull()
    with pytest.raises(InputError, match="Protocol not known"):
        fetch("s4://bucket/data")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(InputError, match="set OBS_ENDPOINT"):
        remote.open_url("obs://bucket/data")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://id:se/cr+et@bucket/a.zip", "s3://bucket/a.zip"),
        ("s3://id:123/se@cret@bucket/a.zip", "s3://bucket/a.zip"),
        ("s3://id:secret@bucket/a@2x.zip", "s3://bucket/a@2x.zip"),
        ("https://token@host/a.zip?X-Amz-Signature=abc", "https://host/a.zip"),
        ("https://host:9000/a@2x.zip", "https://host:9000/a@2x.zip"),
        ("data/me:you@home?.zip", "data/me:you@home?.zip"),
    ],
)
def test_redaction(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize("kind", ["s3", "folder"])
def test_an_empty_machine_gets_the_finished_checkpoints_that_were_kept(bucket, tmp_path, kind):
    url = f"s3://{bucket}/run" if kind == "s3" else str(tmp_path / "remote")
    first = write(
        tmp_path / "first", {".stepcell": b"", "train.log": b"1", **checkpoint(9), ".a.partial": b""}
    )
    mirror = Mirror(url, first)
    assert not mirror.holds_run()
    assert mirror.push()
    shutil.rmtree(first / "checkpoints")
    write(
        first, {"train.log": b"12", **checkpoint(10), "checkpoints/step-11/state.safetensors": b"unfinished"}
    )
    assert mirror.push()
    second = Mirror(url, tmp_path / "second")
    assert second.holds_run()
    second.pull()
    assert contents(tmp_path / "second") == {".stepcell": b"", "train.log": b"12", **checkpoint(10)}


@pytest.mark.parametrize(("step", "log"), [(9, b"remote"), (11, b"local")])
def test_pulling_replaces_only_a_run_that_is_behind(bucket, tmp_path, step, log):
    Mirror(f"s3://{bucket}/run", write(tmp_path / "a", {"train.log": b"remote", **checkpoint(10)})).push()
    local = write(tmp_path / "b", {"train.log": b"local", **checkpoint(step)})
    Mirror(f"s3://{bucket}/run", local).pull()
    assert (local / "train.log").read_bytes() == log


def test_a_failed_upload_is_retried_reported_and_made_up_for(s3, bucket, tmp_path, monkeypatch, caplog):
    local = write(tmp_path / "run", checkpoint(1))
    mirror = Mirror(f"s3://dummy-id:hunter22@{bucket}/run", local)
    assert mirror.push()
    shutil.rmtree(local)
    write(local, checkpoint(2))
    tried = []

    def refuse(source, target):
        tried.append(target.rpartition("/")[2])
        raise OSError("hunter22 and dummy-secret were refused")

    with monkeypatch.context() as patch:
        patch.setattr(mirror._filesystem, "put_file", refuse)
        assert not mirror.push()
    assert tried == ["state.safetensors"] * 3
    assert "*** and *** were refused" in caplog.text
    assert "hunter22" not in caplog.text
    assert contents(local) == checkpoint(2)
    assert s3.find(bucket) == [f"{bucket}/run/{name}" for name in checkpoint(1)]
    assert mirror.push()
    assert s3.find(bucket) == [f"{bucket}/run/{name}" for name in checkpoint(2)]


def test_a_killed_cloud_run_is_finished_on_an_empty_machine(s3, bucket, tmp_path):
    s3.pipe(
        f"{bucket}/data.zip", zipped({f"photos/{path.name}": path.read_bytes() for path in train_photos()})
    )
    login, machine = f"s3://dummy-id:hunter22@{bucket}", tmp_path / "cache"
    flags = ["denoising", "--data_url", f"{login}/data.zip", "--train_url", f"{login}/run", "--resume"]
    flags += ["--out", machine / "run", "--save_every", 20, "--val_every", 10**6, "--keep", 2]
    flags += ["--net.depth", 2, "--net.width", 4, "--patch", 16, "--mode", "pynative"]

    def uploaded():
        return [int(name.split("/")[-2][5:]) for name in s3.find(bucket) if name.endswith("manifest.json")]

    # The run is too long to end before the kill, however fast the machine.
    with subprocess.Popen(command(*flags, "--steps", 10**6), stdout=subprocess.DEVNULL) as first:
        while first.poll() is None and not uploaded():
            time.sleep(0.1)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    assert not s3.exists(f"{bucket}/run/result.json")
    shutil.rmtree(machine)

    steps = max(uploaded()) + 40
    done = stepcell(*flags, "--steps", steps)
    assert "step 10/" not in done.stdout
    copy = {name.partition("/run/")[2]: s3.cat_file(name) for name in s3.find(f"{bucket}/run")}
    assert json.loads(copy["result.json"])["steps"] == steps
    logged = [line["step"] for line in map(json.loads, copy["metrics.jsonl"].splitlines()) if "loss" in line]
    assert logged == [1, *range(10, steps + 1, 10)]
    assert copy["model.safetensors"] == (machine / "run" / "model.safetensors").read_bytes()
    assert uploaded() == [steps - 20, steps]
    assert b"hunter22" not in b"".join([*copy.values(), (done.stdout + done.stderr).encode()])
