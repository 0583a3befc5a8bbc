"""The wheel that is built from the sdist, and the README's own example."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from commands import ROOT

from stepcell.cli import main


def test_a_checkout_without_links_runs_and_builds_a_wheel_of_every_module(tmp_path):
    junk = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=junk)
    home = source / "src"
    folders = os.walk(home / "stepcell", followlinks=True)
    modules = {os.path.relpath(f"{folder}/{name}", home) for folder, _, names in folders for name in names}
    for link in filter(Path.is_symlink, list(home.glob("stepcell/*"))):
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))  # as git does with core.symlinks=false
    assert b"--sigma" in subprocess.check_output(
        [sys.executable, "-B", source / "cli.py", "denoising", "--help"]
    )

    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site-packages")
    assert packed == modules

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site-packages")}
    command = [sys.executable, "-m", "stepcell", "denoising", "--help"]
    assert b"--sigma" in subprocess.run(command, capture_output=True, env=env, cwd=tmp_path).stdout


def test_the_readmes_task_learns(tmp_path, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "task.py").write_text(code)
    assert main([f"{tmp_path}/task.py:Line", "--steps", "200", "--lr", "0.1", "--out", str(tmp_path)]) == 0
    assert float(re.search(r"score: loss (\S+)", capsys.readouterr().out)[1]) < 1e-3


def test_every_link_in_the_manual_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text())]
    assert len(links) > 20

    def leads_somewhere(page, link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not (anchor and target.exists()):
            return target.exists()
        titles = re.findall(r"^#+ (.+)", target.read_text(), re.M)
        return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    assert not [(page.name, link) for page, link in links if not leads_somewhere(page, link)]


def test_the_api_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "api.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "Run `make docs`."
