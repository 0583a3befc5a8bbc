"""All the ways in which a command is not run as it is typed. Each rule is a pattern for the command's text."""

import re
import socket

from pages import Call

STEPS = 2

SKIPS = {
    r"^pip install": "installs packages, as CI does before any test",
    r"^make (demo|test)$": "sets up .venv, and then runs the denoising demo or these tests",
    r"\b(srun|scontrol) ": "needs a Slurm cluster",
    r"--device_target (Ascend|GPU)": "needs a card",
}

CUTS = {
    r"--ranks \d+": "--ranks 2",
    r"\[TRIALS\]": "2",
    r"--worker_num=\d+ --local_worker_num=\d+": "--worker_num=2 --local_worker_num=2",
    r"--master_addr=\S+ --master_port=\d+": "--master_addr=127.0.0.1 --master_port={port}",
}

SMALLER = {
    r"--preset detr|--weights detr-r50": "--batch_size 1",
    # In float16, the first steps would all go on lowering the loss scale.
    r"--preset arcface": "--batch_size 2 --net.width 16 --loss_scale.value 1",
    r"detection .*--config": "--batch_size 1 --image_size 320",
}
"""More flags for training with a recipe that would take over 4 GB, or a minute."""

CONFIG_COMMANDS = {
    "degradations.md": "python cli.py editing --data photos",
    "editing.md": "python cli.py editing --data photos",
    "settings.md": "python cli.py detection",
}
"""What a page's YAML blocks are the `--config` of."""


def reason_to_skip(text):
    return next((reason for pattern, reason in SKIPS.items() if re.search(pattern, text)), None)


def cut_command(text):
    for pattern, short in CUTS.items():
        if re.search(pattern, text):
            text = re.sub(pattern, short.format(port=_free_port()), text)
    if Call.of(text).verb == "train":
        text = re.sub(r" --(steps|epochs) \d+", "", text) + f" --steps {STEPS}"
        text += "".join(f" {flags}" for pattern, flags in SMALLER.items() if re.search(pattern, text))
    return text


def cut_python(text):
    return re.sub(r'(\bsteps=|"steps": )\d+', rf"\g<1>{STEPS}", text)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
