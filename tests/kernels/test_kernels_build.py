"""Other builds of the same sources: under AddressSanitizer, at other vector widths, and by racing ranks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernel_calls
import numpy as np
import pytest

from stepcell.kernels import build
from stepcell.kernels.build import build_library


def assert_same_as_the_usual_build(outputs):
    for found, expected in zip(outputs, kernel_calls.run_all(build_library()), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * max(np.abs(expected).max(), 1))


def test_address_sanitizer_finds_nothing(tmp_path):
    def locate(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    if not Path(locate("libasan.so")).is_absolute():
        pytest.skip("needs the compiler's AddressSanitizer runtime")
    library = build_library(["-O1", "-fsanitize=address"])
    # Python itself leaks at exit.
    preload = {
        "LD_PRELOAD": f"{locate('libasan.so')} {locate('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    command = [sys.executable, kernel_calls.__file__, library, tmp_path / "out.npz"]
    done = subprocess.run(command, env=os.environ | preload, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert_same_as_the_usual_build(np.load(tmp_path / "out.npz").values())


@pytest.mark.parametrize("lanes", [4, 16], ids=["neon", "avx512"])
def test_other_vector_widths_agree(lanes):
    library = build_library(["-O0", f"-DFORCED_LANES={lanes}"])
    assert_same_as_the_usual_build(kernel_calls.run_all(library))


def test_racing_builds_compile_once_and_an_edit_compiles_again(tmp_path, monkeypatch):
    compiler, calls, source = tmp_path / "compiler", tmp_path / "calls", tmp_path / "one.cc"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{calls}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    source.write_text("int one() { return 1; }")
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(lambda _: build_library(), range(4)))
    assert library.read_bytes().startswith(b"\x7fELF")
    assert calls.read_text().count("-shared") == 1
    source.write_text("int one() { return 2; }")
    assert build_library() != library
