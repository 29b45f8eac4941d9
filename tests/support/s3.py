"""An S3 server on loopback, and the variables that point a client at it and nowhere else."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from tests.support.services import free_port, wait_for

BUCKET = "data"


@contextmanager
def s3_server() -> Iterator[dict[str, str]]:
    """The server has one empty bucket, `BUCKET`."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    variables = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }

    def has_bucket() -> bool:
        with suppress(httpx.TransportError):
            return httpx.put(f"{url}/{BUCKET}", trust_env=False, timeout=60).is_success
        return False

    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | variables, stdout=quiet, stderr=quiet) as server:
        try:
            wait_for(has_bucket)
            yield variables
        finally:
            server.terminate()
