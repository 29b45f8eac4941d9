"""A model's capabilities, as every dialect's model listing names them."""

from slackwater.core.models import Capabilities


def capability_names(capabilities: Capabilities) -> list[str]:
    if capabilities.task != "generate":
        return ["embeddings", "rerank"] if capabilities.task == "embed" else ["rerank"]
    optional = (
        ["function_calling"] * capabilities.tools
        + ["vision"] * capabilities.vision
        + ["reasoning"] * capabilities.reasoning
    )
    return ["text_generation", "structured_output", *optional]
