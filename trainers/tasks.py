"""The built-in tasks, by name. Their classes are imported on use: MindSpore's import takes seconds."""

TASKS = {
    "denoising": "Remove noise from images",
    "editing": "Enlarge, deblur and inpaint images and video",
    "pose": "Find the keypoints of people, animals or tools",
    "face": "Recognise faces by their embeddings",
    "detection": "Find objects with Faster R-CNN or DETR",
}


def trainer_spec(task: str) -> str:
    return f"stepcell.trainers.{task}.trainer:{task.title()}Trainer"


def config_spec(task: str) -> str:
    return f"stepcell.trainers.{task}.config:{task.title()}Config"
