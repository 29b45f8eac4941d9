"""Bulk jobs: rows go through the queue, and their answers are kept on this machine to resume from and to reuse."""

from slackwater.client.jobs.job import Job, RowResult
from slackwater.client.jobs.rows import run_rows
from slackwater.client.jobs.runner import JobProgress
from slackwater.client.jobs.tasks import Column, EmbeddingTask, PromptTask, Task

__all__ = ["Column", "EmbeddingTask", "Job", "JobProgress", "PromptTask", "RowResult", "Task", "run_rows"]
