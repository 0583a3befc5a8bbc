"""What the manual of the last release showed is called the same way, and trains the same recipe.

`api.txt` holds its names and signatures, from `signatures.describe`. A line of that file or of `settings.yaml`
changes only with an upgrade step in CHANGELOG.md.
"""

import json
from functools import reduce
from pathlib import Path

import pytest
import signatures
import yaml

import stepcell
from stepcell.trainers.configs.flags import Flags

HERE = Path(__file__).parent
SETTINGS = yaml.safe_load((HERE / "settings.yaml").read_text())


def value(config, name):
    return json.loads(json.dumps(reduce(getattr, name.split("."), config)))


def test_every_name_can_be_called_as_it_was():
    lines = (HERE / "api.txt").read_text().splitlines()
    assert {line: why for line in lines if (why := signatures.broken(line))} == {}
    public = {line[9:].split("(")[0] for line in lines if line.startswith("stepcell:")}
    assert {name for name in public if "." not in name} <= set(stepcell.__all__)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("stepcell:Missing", "Missing is gone"),
        ("stepcell:Objective(name, optimizer, loss)", "optimizer has moved"),
        ("stepcell:Objective(name, loss)", "optimizer is new and required"),
        ("stepcell:Predictor(network, size=16)", "size is gone"),
        ("stepcell:Predictor(network, batch_size=1)", "the default of batch_size has changed"),
    ],
)
def test_a_break_would_be_seen(line, why):
    assert signatures.broken(line) == why


@pytest.mark.parametrize("task", SETTINGS)
def test_flags_and_presets_mean_what_they_did(task):
    cls, released = getattr(stepcell, f"{task.title()}Config"), SETTINGS[task]
    typed = [f"--{n}={v if isinstance(v, str) else json.dumps(v)}" for n, v in released["flags"].items()]
    given = stepcell.resolve(cls, Flags(cls).parse(typed))
    assert {name: value(given, name) for name in released["flags"]} == released["flags"]
    recipes = [({}, released["demo"])]
    recipes += [
        ({"preset": name, "data": "d"}, own | {"data": "d"}) for name, own in released["presets"].items()
    ]
    for settings, changes in recipes:
        config = stepcell.resolve(cls, settings)
        assert {name: value(config, name) for name in released["flags"]} == released["flags"] | changes
