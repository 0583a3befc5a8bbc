"""A reader of one page, who types its steps into a scratch folder with the checkout's files in it."""

import ast
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import fragments
import pytest
import rules
import stand_ins
from commands import ROOT
from evidence import require_work
from pages import KINDS, Call, steps_of
from s3_server import s3_on_loopback

from stepcell import resolve
from stepcell.trainers.configs.flags import Flags
from stepcell.trainers.tasks import TASKS, config_class
from stepcell.weights.catalog import MODELS

CHECKOUT = ("cli.py", "benchmarks", "docs", "examples")
INPUTS = ("--data", "--val_data", "--input", "--config", "--gallery", "--weights", "--discriminator_weights")
NO_STAND_IN = f"If the reader is taken to have it, add it to STAND_INS in {stand_ins.__file__}."
_HUB_UNREACHABLE = re.compile(r"https://huggingface\.co/\S+ cannot be downloaded \((?!HTTP|its SHA)")


class Reader(ExitStack):
    def __init__(self, page, folder):
        super().__init__()
        self.page, self.steps, self.passed = page, steps_of(page), set()
        patch = self.enter_context(pytest.MonkeyPatch.context())
        patch.chdir(folder)
        for name in CHECKOUT:
            Path(name).symlink_to(ROOT / name)
        for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
            patch.delenv(name)
        patch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
        patch.setenv("PYTHONPATH", str(ROOT / "src"))
        patch.setenv("STEPCELL_CACHE", str(folder / ".cache"))
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("WANDB_MODE", "offline")

    def follow(self, step):
        """Run `step`. Those that it builds on come first, if they were not selected or did not pass."""
        if step.kind == "mistagged":
            pytest.fail(f"{step}: would not be run. Tag the block as one of {', '.join(KINDS)}.")
        if step.kind == "sh" and (reason := rules.reason_to_skip(step.text)):
            _require_known_flags(step.text)
            pytest.skip(reason)
        for earlier in self.steps[: self.steps.index(step)]:
            if earlier not in self.passed and _builds_on(step, earlier):
                self.follow(earlier)
        {"sh": self._shell, "python": self._python, "yaml": self._config}[step.kind](step.text, step.line)
        self.passed.add(step)

    def _shell(self, text, line):
        command = rules.cut_command(text)
        call = Call.of(command)
        self._provide_for(call)
        before = _files()
        code, printed = _bash(command)
        print(f"$ {command}\n{printed}")
        if code and _HUB_UNREACHABLE.search(printed):
            pytest.skip("needs the Hugging Face hub")
        assert code == 0, f"`{command}` ended with exit code {code}:\n{printed[-3000:]}"
        require_work(call, printed, [path for path, time in _files().items() if before.get(path) != time])
        if url := call.flag("--train_url"):
            assert self._s3.exists(f"{url}/model.safetensors"), printed

    def _config(self, text, line):
        assert self.page.name in rules.CONFIG_COMMANDS, (
            f"Add the page to CONFIG_COMMANDS in {rules.__file__}."
        )
        Path(file := f"line{line}.yaml").write_text(text)
        for name in re.findall(r"^(?:data|val_data|weights): (\S+)", text, re.M):
            self._provide(name)
        self._shell(f"{rules.CONFIG_COMMANDS[self.page.name]} --config {file}", line)

    def _python(self, text, line):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._provide(node.value)
        file = str(Path("page.py").resolve())
        try:
            self._interpreter.submit(fragments.run_block, rules.cut_python(text), line, file).result(900)
        except Exception as error:
            if _HUB_UNREACHABLE.search(str(error)):
                pytest.skip("needs the Hugging Face hub")
            if re.search("[Nn]o such file|is not a file|does not exist", str(error)):
                pytest.fail(f"{error}\n{NO_STAND_IN}")
            raise

    def _provide_for(self, call):
        for flag, word in zip(["", *call.words], call.words, strict=False):
            if word.startswith("s3://"):
                self._upload(word, is_input=flag != "--train_url")
            elif flag == "--config" and not Path(word).exists():
                [block] = [step for step in self.steps if step.kind == "yaml"]
                Path(word).write_text(block.text)
            elif flag != "--out":
                self._provide(name := word.partition(":")[0])
                if (flag in INPUTS or name.endswith(".py")) and name not in MODELS:
                    assert Path(name).exists(), f"No earlier step makes {name}. {NO_STAND_IN}"
        if call.verb == "predict" and call.task in TASKS and not call.flag("--weights"):
            self._provide(next(iter(config_class(call.task).DEFAULT_MODELS)))
            for name in stand_ins.BESIDE_THE_DEFAULT.get(call.task, ()):
                self._provide(name)
        if call.task in TASKS and (preset := config_class(call.task).PRESETS.get(call.flag("--preset"))):
            self._provide(preset.get("weights"))

    def _provide(self, name):
        stand_ins.provide(self.page, name)

    def _upload(self, url, is_input):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self._s3.makedirs(bucket, exist_ok=True)
        if is_input:
            self._provide(name := Path(key).name)
            assert Path(name).exists(), f"No earlier step makes {url}. {NO_STAND_IN}"
            self._s3.put(name, url, recursive=True)

    @cached_property
    def _s3(self):
        return self.enter_context(s3_on_loopback())

    @cached_property
    def _interpreter(self):
        source = ""
        for step in self.steps:
            if step.kind == "python":
                source += "\n" * (step.line - 1 - source.count("\n")) + rules.cut_python(step.text)
        Path("page.py").write_text(source)
        return self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))


def _require_known_flags(text):
    """All that can be tested of a command that cannot run here."""
    if (found := re.search(r'cli\.py (\w+) (--[^"]*)', text)) and found[1] in TASKS:
        settings = config_class(found[1])
        resolve(settings, Flags(settings).parse(shlex.split(found[2])))


def _builds_on(step, earlier):
    if earlier.kind != "sh":
        return earlier.kind == step.kind == "python"
    out = Call.of(earlier.text).flag("--out")
    return bool(out) and f"{out}/" in step.text


def _bash(command):
    """Its exit code and all that it printed. No process of it is left, not even a worker of msrun's."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["bash", "-c", command], text=True, start_new_session=True, **pipes) as process:
        try:
            printed, _ = process.communicate(timeout=900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, printed


def _files():
    """When each file in the scratch folder was written. Hidden files and the checkout's are left out."""
    paths = [Path(folder, name) for folder, _, names in os.walk(".") for name in names]
    return {path: path.stat().st_mtime_ns for path in paths if not any(p[0] == "." for p in path.parts)}
