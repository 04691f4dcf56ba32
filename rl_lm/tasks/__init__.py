"""Generated tasks with exact answers."""

from rl_lm.tasks.catalog import TASKS, Task, generate

__all__ = ["TASKS", "Task", "generate"]
