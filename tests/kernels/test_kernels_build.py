"""Other builds of the same sources: under AddressSanitizer, for other CPUs, and by racing ranks."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from commands import ROOT

from stepcell.kernels import build
from stepcell.kernels.build import build_library


def self_test(library, rounds=24, env=None):
    command = [sys.executable, "-m", "stepcell.kernels.selftest", library, *map(str, range(rounds))]
    env = os.environ | {"PYTHONPATH": str(ROOT / "src")} | (env or {})
    done = subprocess.run(command, env=env, cwd=library.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_usual_build_agrees_with_numpy_at_random_sizes():
    self_test(build_library(), 60)


def test_address_sanitizer_finds_nothing():
    def locate(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    if not Path(locate("libasan.so")).is_absolute():
        pytest.skip("needs the compiler's AddressSanitizer runtime")
    # Python itself leaks at exit.
    preload = {
        "LD_PRELOAD": f"{locate('libasan.so')} {locate('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    self_test(build_library(["-O1", "-fsanitize=address"]), env=preload)


@pytest.mark.parametrize("lanes", [4, 16], ids=["neon", "avx512"])
def test_other_vector_widths_agree(lanes):
    self_test(build_library(["-O0", f"-DFORCED_LANES={lanes}"]), 8)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_an_optimised_build_for_avx2_agrees():
    self_test(build_library(["-march=haswell"]))


def test_racing_builds_compile_once_and_any_edit_compiles_again(tmp_path, monkeypatch):
    compiler, calls = tmp_path / "compiler", tmp_path / "calls"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{calls}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    shutil.copy(build.SOURCES / "layouts.h", tmp_path)
    (tmp_path / "one.h").write_text("constexpr int STATUS = 1;")
    (tmp_path / "one.cc").write_text('#include "one.h"\nextern "C" int status() { return STATUS; }')
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(lambda _: build_library(), range(4)))
    assert calls.read_text().count("-shared") == 1
    assert ctypes.CDLL(str(library)).status() == 1
    (tmp_path / "one.h").write_text("constexpr int STATUS = 2;")
    assert ctypes.CDLL(str(build_library())).status() == 2
    (tmp_path / "one.cc").write_text('extern "C" int status() { return 3; }')
    assert ctypes.CDLL(str(build_library())).status() == 3
