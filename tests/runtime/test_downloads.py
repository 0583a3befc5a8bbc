"""Weights and data from a web server on loopback that misbehaves as real ones do."""

import builtins
import hashlib
import http.server
import logging
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from stepcell.runtime.errors import InputError, RunError
from stepcell.runtime.io import remote
from stepcell.runtime.io.storage import fetch
from stepcell.weights import sources

PAGE = b"\n<!-- portal -->\n<!DOCTYPE html><html><body>Sign in</body></html>"
CUT_OFF, HUNG_UP = "half of the file", "no answer"


def model(value):
    return safetensors.numpy.save({"weight": np.full(4096, value, np.float32)})


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves `files` by path and query, after it has given each of the `failures`. A text redirects."""
    monkeypatch.setenv("STEPCELL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(remote, "RETRY_WAITS", (0, 0))
    web = SimpleNamespace(files={}, failures=[], asked=[], cache=tmp_path / "cache")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            web.asked.append(self.path)
            failure = web.failures.pop(0) if web.failures else None
            if failure == HUNG_UP:
                return
            content = web.files.get(self.path, b"")
            if isinstance(content, str):
                self.send_response(302)
                self.send_header("Location", content)
                self.end_headers()
                return
            self.send_response(failure if isinstance(failure, int) else 200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if failure == CUT_OFF else content)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        web.url = f"http://127.0.0.1:{running.server_port}"
        yield web
        running.shutdown()


@pytest.fixture(params=[sources.find, fetch], ids=["weights", "data"])
def get(request):
    return request.param


def kept(web):
    return [path for path in web.cache.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_the_query_chooses_the_file_and_is_stored_nowhere(web, get, caplog):
    web.files = {"/get.php?id=secret-A": model(1), "/get.php?id=secret-B": model(2)}
    with caplog.at_level(logging.INFO, "stepcell"):
        for path, content in [*web.files.items()] * 2:
            assert get(web.url + path).read_bytes() == content
    assert len(kept(web)) == 2
    assert "secret" not in f"{list(web.cache.rglob('*'))}{caplog.text}"


def test_weights_are_asked_for_once(web):
    web.files = {"/uc?id=A": model(1)}
    assert sources.find(f"{web.url}/uc?id=A") == sources.find(f"{web.url}/uc?id=A")
    assert len(web.asked) == 1


def test_ranks_that_ask_together_download_weights_once(web):
    web.files = {"/m.bin": model(1)}
    with ThreadPoolExecutor(4) as pool:
        [path] = set(pool.map(sources.find, [f"{web.url}/m.bin"] * 4))
    assert path.read_bytes() == model(1) and len(web.asked) == 1


def test_a_link_is_sent_as_it_was_signed_and_quoted_only_if_it_must_be(web, get):
    signed = "/cdn/m.bin?key=a%2Fb%3A%27"
    web.files = {signed: model(1), "/m.bin": signed, "/my%20m.bin": model(1)}
    for path in (signed, "/m.bin", "/my m.bin"):
        assert get(web.url + path).read_bytes() == model(1)


def test_the_proxy_of_the_environment_is_used(web, get, monkeypatch):
    """The server is its own proxy, and a proxy is asked for the whole address."""
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("http_proxy", web.url)
    web.files = {f"{web.url}/m.bin": model(1)}
    assert get(f"{web.url}/m.bin").read_bytes() == model(1)


def test_a_page_that_an_earlier_release_kept_is_not_used(web):
    url, web.files = f"{web.url}/m.bin", {"/m.bin": model(1)}
    (folder := web.cache / "models" / hashlib.sha256(url.encode()).hexdigest()[:16]).mkdir(parents=True)
    (folder / "m.bin").write_bytes(PAGE)
    assert sources.find(url).read_bytes() == model(1)


@pytest.mark.parametrize("name", ["m.bin", "m.zip", "uc"])
def test_a_login_page_is_refused_and_not_kept(web, get, name):
    web.files = {f"/{name}?token=secret": PAGE}
    with pytest.raises(InputError, match=f"^{web.url}/{name}: is a web page"):
        get(f"{web.url}/{name}?token=secret")
    assert not kept(web)


@pytest.mark.parametrize("answer", [b'{"error": "sign in"}', model(1)[:-9]], ids=["json", "cut short"])
def test_no_other_answer_stands_in_for_the_model_afterwards(web, answer):
    web.files = {"/m.bin": answer}
    with pytest.raises(InputError, match=f"^{web.url}/m.bin: is (not a file of weights|damaged)"):
        sources.find(f"{web.url}/m.bin")
    web.files = {"/m.bin": model(1)}
    assert sources.find(f"{web.url}/m.bin").read_bytes() == model(1)


def test_an_onnx_detector_and_xml_labels_are_no_pages(web):
    onnx = pytest.importorskip("onnx")
    detector = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])).SerializeToString()
    web.files = {"/d.onnx": detector, "/a.xml": b'<?xml version="1.0"?>\n<!-- VOC --><annotation/>'}
    assert sources.find(f"{web.url}/d.onnx").read_bytes() == detector
    assert fetch(f"{web.url}/a.xml").read_bytes() == web.files["/a.xml"]


@pytest.mark.parametrize("failures", [[503], [429, 502], [HUNG_UP] * 2, [CUT_OFF] * 2], ids=str)
def test_a_passing_failure_is_tried_again(web, get, failures):
    web.files, web.failures = {"/m.bin": model(1)}, list(failures)
    assert get(f"{web.url}/m.bin").read_bytes() == model(1)


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (404, 1), (403, 1)])
def test_a_lasting_failure_is_named_by_its_status(web, get, status, tries):
    web.failures = [status] * 9
    with pytest.raises(InputError, match=f"HTTP {status}") as raised:
        get(f"{web.url}/m.bin?token=secret")
    assert len(web.asked) == tries
    assert "secret" not in str(raised.value) and not kept(web)


@pytest.fixture
def full_disk(web, monkeypatch):
    """Whatever is written into the cache goes to /dev/full."""
    real = open

    def opened(file, mode="r", *args, **kwargs):
        is_cached = "w" in mode and str(file).startswith(str(web.cache))
        return real("/dev/full" if is_cached else file, mode, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", opened)


def test_a_full_disk_is_named_and_not_tried_again(web, get, full_disk):
    web.files = {"/m.bin": model(1)}
    with pytest.raises(RunError, match=f"{web.cache}.* is full.*STEPCELL_CACHE"):
        get(f"{web.url}/m.bin")
    assert len(web.asked) == (2 if get is fetch else 1)  # Data is first asked for its version.
    assert not kept(web)


def test_a_disk_that_fills_while_unpacking_is_named(web, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("a.bin", model(1))
    monkeypatch.setattr(
        "shutil.copyfileobj", lambda content, _: Path("/dev/full").write_bytes(content.read())
    )
    with pytest.raises(RunError, match="is full"):
        fetch(str(tmp_path / "data.zip"))
