import json
import socket
import subprocess
import sys

import pytest

from slackwater.cli.banner import banner
from slackwater.core.settings import Settings
from slackwater.store import Store
from tests.support.services import free_port
from tests.support.serving import slackwater


def refusal(*arguments, **variables):
    done = slackwater(*arguments, HF_HUB_OFFLINE=1, **variables)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


@pytest.fixture
def serve(tmp_path):
    return ["serve", "--port", "0", "--data-dir", tmp_path / "data"]


def test_a_taken_port_is_one_sentence_and_nothing_is_created(serve, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is taken" in refusal(*serve, "--port", port)
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_model_is_one_sentence(serve):
    assert "nobody/nothing" in refusal(*serve, "--model", "nobody/nothing")


def test_a_model_too_big_for_memory_is_one_sentence(serve, tmp_path):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128_000,
        "hidden_size": 65_536,
        "intermediate_size": 262_144,
        "num_hidden_layers": 500,
        "num_attention_heads": 512,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "choose a smaller model" in refusal(*serve, "--model", tmp_path, "--device", "cpu")


def test_an_unreachable_database_is_one_sentence_without_its_password(serve):
    message = refusal(*serve, SLACKWATER_DATABASE_URL=f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db")
    assert "Cannot open the database" in message
    assert "hunter2" not in message


def test_a_data_folder_that_cannot_be_made_is_one_sentence(tmp_path):
    (tmp_path / "file").touch()
    assert "--data-dir" in refusal("serve", "--port", 0, "--data-dir", tmp_path / "file/data")


def test_keys_create_prints_a_working_key_for_the_account(tmp_path):
    first, second = (slackwater("keys", "create", "team", "--data-dir", tmp_path).stdout.strip() for _ in range(2))
    with Store.open(Settings(data_dir=tmp_path)) as store:
        one, other = store.keys.authenticate(first), store.keys.authenticate(second)
    assert (one.account, one.admin) == (other.account, False)
    assert one.id != other.id
    assert "printable" in refusal("keys", "create", " ", "--data-dir", tmp_path)


def test_controls_says_when_it_has_no_key_or_no_server(tmp_path):
    command, url = ["controls", "m", "--data-dir", tmp_path], f"http://127.0.0.1:{free_port()}"
    assert "set SLACKWATER_API_KEY" in refusal(*command, SLACKWATER_URL=url)
    assert f"Cannot reach Slackwater at {url}" in refusal(*command, SLACKWATER_URL=url, SLACKWATER_API_KEY="key")


def test_the_banner_keeps_a_configured_key_out_of_the_output():
    text = banner(Settings(admin_key="hunter2", host="0.0.0.0"), ["big"], "hunter2")
    assert "hunter2" not in text
    assert "first-run" not in text
    assert "http://127.0.0.1:8480" in text


def test_help_and_the_supervisor_import_no_heavy_library():
    code = "import sys, slackwater.cli.main, slackwater.cli.commands.serve; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in loaded
    assert {"fastapi", "httpx", "huggingface_hub", "numpy", "sqlalchemy", "torch"}.isdisjoint(loaded)
