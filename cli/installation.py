"""Which distribution is installed: `slackwater`, or `slackwater-client`, which has only cli/, client/ and core/."""

from importlib.util import find_spec

from slackwater.core.errors import SlackwaterError


def has_server() -> bool:
    return find_spec("slackwater.store") is not None


def require_server(subject: str) -> None:
    if not has_server():
        raise SlackwaterError(
            f"{subject} needs the whole of Slackwater, and this is only its client: in Slackwater's repository, run "
            "`pip uninstall slackwater-client` and then `pip install .`"
        )


def name_and_version() -> str:
    from importlib.metadata import version

    name = "slackwater" if has_server() else "slackwater-client"
    return f"{name} {version(name)}"
