"""Both distributions, installed outside the checkout with all of their dependencies, as a user gets them."""

import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.distributions import CLIENT, ROOT, build_wheel, copy_source, read_csv, run
from tests.support.serving import Serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def uv_install(environment, *arguments):
    subprocess.run(
        [sys.executable, ROOT / ".ci/install.py", "--quiet", "--python", environment, *arguments], check=True
    )


@pytest.fixture(params=["wheel", "git"])
def requirements(request, tmp_path):
    """What to give pip for the server, and for the small client."""
    source = copy_source(tmp_path / "source")
    if request.param == "wheel":
        yield build_wheel(source, tmp_path / "server-dist"), build_wheel(source / CLIENT, tmp_path / "client-dist")
    else:
        git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "The source"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)
        yield f"git+{source.as_uri()}", f"git+{source.as_uri()}#subdirectory={CLIENT}"
    shutil.rmtree(tmp_path / "server", ignore_errors=True)  # Gigabytes, which pytest would keep.


def test_the_server_runs_the_main_job_and_the_small_client_a_bulk_job(requirements, tmp_path, receiver):
    for name in ("server", "client"):
        venv.create(tmp_path / name, symlinks=True)
    uv_install(tmp_path / "server", "--constraint", ROOT / "constraints.txt", requirements[0])
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", tmp_path / "client", "install", requirements[1]], check=True
    )
    shutil.rmtree(tmp_path / "source")
    assert sum(file.lstat().st_size for file in (tmp_path / "client").rglob("*")) < 150e6

    with Serve(tmp_path, program=tmp_path / "server/bin/slackwater") as server:
        server.start()
        question = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 12}
        assert "Paris" in server.responses(server.submit([question], webhook_url=receiver.url))[0]["result"]["response"]
        assert receiver.wait("batch.succeeded")

        (laptop := tmp_path / "laptop").mkdir()
        (laptop / "in.csv").write_text("country\nJapan\nItaly\n")
        flags = ["-o", "out.csv", "--prompt", "What is the capital of {country}?", "--temperature", 0]
        variables = {"SLACKWATER_URL": server.url, "SLACKWATER_API_KEY": server.key}
        done = run(tmp_path / "client/bin/slackwater", "run", "in.csv", *flags, cwd=laptop, **variables)
    assert done.returncode == 0, done.stderr
    japan, italy = read_csv(laptop / "out.csv")
    assert "Tokyo" in japan["answer"]
    assert "Rome" in italy["answer"]


@pytest.mark.parametrize("platform", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-apple-darwin"])
def test_every_dependency_of_the_small_client_has_a_wheel_for(platform, tmp_path):
    venv.create(tmp_path / "client", symlinks=True)
    wanted = ["--requirement", ROOT / CLIENT / "pyproject.toml", "--all-extras"]
    uv_install(tmp_path / "client", "--dry-run", "--only-binary", ":all:", "--python-platform", platform, *wanted)
