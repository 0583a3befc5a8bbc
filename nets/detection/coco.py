"""COCO's classes, as published detectors number them."""

from typing import Any

# By category id, from 0. The ids that the data set never used keep their rows in those detectors.
_NAMES = """
    -, person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, -,
    stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, -,
    backpack, umbrella, -, -, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat,
    baseball glove, skateboard, surfboard, tennis racket, bottle, -, wine glass, cup, fork, knife, spoon, bowl,
    banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant,
    bed, -, dining table, -, -, toilet, -, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
    toaster, sink, refrigerator, -, book, clock, vase, scissors, teddy bear, hair drier, toothbrush
"""
COCO_SLOTS = [name.strip() for name in _NAMES.split(",")]
UNUSED = {i: f"unused {i}" for i, name in enumerate(COCO_SLOTS) if name == "-"}
_USED_IDS = [i for i in range(len(COCO_SLOTS)) if i not in UNUSED]
USED_CLASSES: dict[str, list[Any]] = {"classes": [COCO_SLOTS[i] for i in _USED_IDS], "class_ids": _USED_IDS}
"""The facts of a detector that has rows for the 80 classes alone."""


def class_facts(count: int, first_id: int) -> dict[str, Any]:
    """What a head with `count` classes tells of them: COCO's names if it has a row for each id up to 90."""
    ids = list(range(first_id, first_id + count))
    if ids[-1:] != [len(COCO_SLOTS) - 1]:
        return {}
    names = [UNUSED.get(i, COCO_SLOTS[i]) for i in ids]
    return {"classes": names, "class_ids": ids}
