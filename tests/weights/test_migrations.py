"""Settings and tensor names of earlier formats. tests/released opens whole runs."""

import json

import pytest
import yaml

import stepcell
from stepcell.weights import migrations

POSE = [
    "network.trunk.stem.0.weight",
    "network.upsample.0.weight",
    "main/moment1/network.trunk.stem.0.weight",
]
USERS = ["network.trunk.weight", "network.left.gate.weight", "network.right.gate.bias", "main.scale.weight"]


@pytest.mark.parametrize(
    ("state", "stored", "meant"),
    [
        (POSE, "trunk.stem", ["backbone.stem"]),
        (POSE, "backbone", ["backbone"]),
        (POSE, "stem", ["backbone.stem"]),
        ([], "trunk.stem", ["backbone.stem"]),
        (USERS, "trunk", ["trunk"]),
        (USERS, "backbone", ["trunk"]),
        (USERS, "gate", ["left.gate", "right.gate"]),
        (USERS, "scale", ["scale"]),
    ],
)
def test_a_stored_part_names_what_it_did(tmp_path, state, stored, meant):
    optimizer = {"frozen": [stored], "rates": {stored: 0.5}}
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"format_version": 1, "trunk": {"depth": 34}, "optimizer": optimizer})
    )
    (checkpoint := tmp_path / "checkpoints/step-00000001").mkdir(parents=True)
    (checkpoint / "manifest.json").write_text(json.dumps({"shapes": dict.fromkeys(state, ())}))
    config = stepcell.resolve(stepcell.PoseConfig, {"config": tmp_path / "config.yaml"})
    assert (config.backbone.depth, config.optimizer.frozen) == (34, meant)
    assert config.optimizer.rates == dict.fromkeys(meant, 0.5)


def test_only_a_stored_file_may_say_trunk(tmp_path):
    (tmp_path / "mine.yaml").write_text("trunk: {depth: 34}")
    with pytest.raises(stepcell.InputError, match="trunk is not a setting"):
        stepcell.resolve(stepcell.PoseConfig, {"config": tmp_path / "mine.yaml"})


def test_a_tensor_is_renamed_only_for_a_network_that_wants_the_new_name():
    stored = {"trunk.weight": 1, "RRDB_trunk.weight": 2, "main/calm": 3}
    assert migrations.tensors(stored, stored) == stored
    wanted = ["backbone.weight", "RRDB_trunk.weight", "main/steps_since_overflow"]
    assert migrations.tensors(stored, wanted) == dict(zip(wanted, (1, 2, 3), strict=True))
