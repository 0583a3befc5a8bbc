"""Each task's real data path, network and loss at the smallest size, on its demo data."""

from stepcell.trainers.configs.base import Settings
from stepcell.trainers.tasks import TASKS, config_class

MINIATURES: dict[str, tuple[str, Settings]] = {
    title: (task, settings) for task in TASKS for title, settings in config_class(task).MINIATURES.items()
}
"""By title: the task and its settings."""
