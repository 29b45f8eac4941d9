"""The background tasks: a plain loop finds what is due, and a Celery worker in the same process sends webhooks."""

from slackwater.workers.tasks.loop import run_tasks

__all__ = ["run_tasks"]
