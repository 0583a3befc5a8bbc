"""The built-in tasks, by the name of their folder. Their classes are imported on use: MindSpore takes seconds."""

from typing import Any

from stepcell.runtime.locate import locate

TASKS = {
    "denoising": "Remove noise from images",
    "editing": "Enlarge, deblur and inpaint images and video",
    "pose": "Find the keypoints of people, animals or tools",
    "face": "Recognise faces by their embeddings",
    "detection": "Find objects with Faster R-CNN or DETR",
}


def trainer_spec(task: str) -> str:
    return f"stepcell.trainers.{task}.trainer:{task.title()}Trainer"


def config_class(task: str) -> Any:
    return locate(f"stepcell.trainers.{task}.config:{task.title()}Config")
