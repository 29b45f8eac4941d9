"""Downloads the models that the quick tests serve, so that no test waits for one.

The files are fetched one by one, as transformers does it. That also works behind a mirror that serves a model's files
but cannot list its tree, and `snapshot_download` then finds them in the cache.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.utils import filter_repo_objects

from slackwater.core.settings import FIRST_RUN_MODEL

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = [
    FIRST_RUN_MODEL,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    EMBEDDING_MODEL,
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
MIXTURE_OF_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"  # Only slow tests use it.
FILES = ["*.json", "*.jinja", "merges.txt", "model.safetensors"]


def download(name: str) -> None:
    info = model_info(name, revision="main")
    files = filter_repo_objects([each.rfilename for each in info.siblings], allow_patterns=FILES)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(hf_hub_download, name, revision=info.sha), files))


def folder_of(name: str) -> Path:
    """Where a model's files lie. They are downloaded if need be."""
    from slackwater.engine.models.checkpoint import fetch_any  # It loads torch.

    return fetch_any(name).folder


if __name__ == "__main__":
    for model in MODELS:
        download(model)
