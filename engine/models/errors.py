"""The error for a model that the engine cannot run."""

from slackwater.core.errors import StartupError


def unsupported(name: str, what: str, instead: str) -> StartupError:
    return StartupError(f"The model {name} {what}, which Slackwater cannot run: {instead}.")
