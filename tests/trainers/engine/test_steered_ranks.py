"""A pipeline and a callback on two ranks."""

import json

from commands import ROOT, stepcell
from PIL import Image


def test_two_ranks_see_each_sample_once_an_epoch_and_both_obey_one(tmp_path):
    for number in range(10):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), (number,) * 3).save(folder / f"{number}.png")
    out, task = tmp_path / "run", f"{ROOT}/tests/support/dealt.py:Dealt"
    stepcell(task, "--data", tmp_path / "data", "--out", out, "--ranks", 2, "--batch_size", 2)
    shares = [json.loads((out / f"seen{rank}.json").read_text()) for rank in range(2)]
    order = [number for at in range(0, 12, 2) for share in shares for number in share[at : at + 2]]
    assert sorted(order[:10]) == sorted(order[10:20]) == list(range(10))
    assert order[:10] != order[10:20]
    assert sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*")) == [2, 6]
    assert [json.loads(line)["step"] for line in (out / "validation.jsonl").read_text().splitlines()] == [
        4,
        6,
    ]
