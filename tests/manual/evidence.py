"""What each verb must leave behind. An exit code of 0 alone proves no work."""

import json
import math
import re
from pathlib import Path

import av
import numpy as np
from PIL import Image
from rules import STEPS


def require_work(call, printed, written):
    """`written` has the files that the command made or changed."""
    if call.verb is None:
        assert printed.strip() or written, "It printed nothing and wrote nothing."
    else:
        assert call.verb in VERBS, f"Say in {__file__} what `{call.verb}` leaves behind."
        VERBS[call.verb](call, printed, written)


def _one(written, name):
    found = [path for path in written if path.name == name]
    assert len(found) == 1, f"It wrote {len(found)} files named {name}, among {list(map(str, written))}."
    return found[0]


def _scored(call, printed, written):
    result = json.loads(_one(written, "result.json").read_text())
    assert result["metrics"] and all(map(math.isfinite, result["metrics"].values())), result
    return result


def trained(call, printed, written):
    assert _scored(call, printed, written)["steps"] == STEPS
    log = _one(written, "train.log").read_text()
    assert ("graph mode" in log) == (call.flag("--mode") != "pynative"), log
    assert ("2 ranks" in log) == bool({"--ranks", "msrun"} & set(call.words)), log
    if tracker := call.flag("--logger"):  # One that fails does not fail the run.
        assert any(tracker in str(path) for path in written), printed
    lines = [json.loads(line) for line in _one(written, "metrics.jsonl").read_text().splitlines()]
    assert lines[-1]["step"] == STEPS and all(math.isfinite(line["loss"]) for line in lines), lines
    assert lines[-1]["skipped"] == 0, lines
    assert (_one(written, "result.json").parent / "model.safetensors") in written


def _checked(call, printed, written):
    _one(written, "result.json")
    assert np.ptp(Image.open(_one(written, "samples.png"))) > 0


def _predicted(call, printed, written):
    """Each input is answered by a picture, a clip with frames, or a file of labels. Something is found."""
    for listing in [path for path in written if path.suffix == ".json"]:
        assert json.loads(listing.read_text()), f"{listing} is empty."
    source = Path(call.flag("--input"))
    for given in [source] if source.is_file() else source.rglob("*.*"):
        answers = [path for path in written if path.stem.startswith(given.stem)]
        assert answers, f"Nothing answers {given}, among {list(map(str, written))}."
        for path in answers:
            if path.suffix == ".mp4":
                with av.open(str(path)) as clip:
                    assert list(clip.decode(video=0)), path
            elif path.suffix in (".png", ".jpg"):
                assert np.ptp(Image.open(path)) > 0, f"{path} is blank."


def _exported(call, printed, written):
    assert _one(written, f"model.{call.flag('--format') or 'mindir'}").stat().st_size
    assert json.loads(_one(written, "model.json").read_text())["task"]


def _converted(call, printed, written):
    suffix = {"coco": ".json", "yolo": ".txt", "voc": ".xml"}[call.flag("--format")]
    assert any(path.suffix == suffix and path.stat().st_size for path in written), written


def _swept(call, printed, written):
    assert len(_one(written, "lr.csv").read_text().splitlines()) > 10
    _one(written, "lr.png")


def _replayed(call, printed, written):
    """The fault recurs, and is traced to a cell."""
    assert re.search(r"first non-finite cell: .+ \(\w+\)", printed), printed


VERBS = {
    "train": trained,
    "eval": _scored,
    "check": _checked,
    "predict": _predicted,
    "export": _exported,
    "convert": _converted,
    "find_lr": _swept,
    "replay": _replayed,
}
