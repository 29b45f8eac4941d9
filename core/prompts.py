"""The prompts that sentence-transformers saves with an encoder, and how a request's `prompt_name` finds one."""

from collections.abc import Collection

from slackwater.core.errors import Kind, RequestError

QUERY, DOCUMENT = "query", "document"
# Every model takes these names. Each stands for the first of its synonyms that the model has a prompt for.
SYNONYMS = {
    QUERY: (QUERY, "search_query"),
    DOCUMENT: (DOCUMENT, "passage", "corpus", "search_document"),
    "classification": ("classification",),
    "clustering": ("clustering",),
}


def prompt_name_of(input_type: str) -> str:
    """Cohere, Voyage and NVIDIA each have their own words for a query and for a document."""
    return next((name for name, synonyms in SYNONYMS.items() if input_type in synonyms), input_type)


def require_prompt(name: str, saved: Collection[str]) -> None:
    if name not in saved and name not in SYNONYMS:
        names = ", ".join(dict.fromkeys([*saved, QUERY, DOCUMENT]))
        message = f"`prompt_name` or `input_type` names a prompt that this model lacks; use one of: {names}."
        raise RequestError(Kind.INVALID_REQUEST, message, "prompt_name")
