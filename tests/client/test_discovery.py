import os

import pytest

from slackwater.cli.client import connect
from slackwater.client import Client, SlackwaterError
from slackwater.core.settings import Settings
from tests.support.services import free_port


@pytest.fixture(autouse=True)
def data_dir(monkeypatch, tmp_path, shared):
    """A data folder with the site's admin key saved in it, and no other setting."""
    for name in [name for name in os.environ if name.startswith("SLACKWATER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLACKWATER_DATA_DIR", str(tmp_path))
    (tmp_path / "admin.key").write_text(shared.admin_key + "\n")
    return tmp_path


def finds(site, **given):
    with Client(**given) as client:
        assert client.url == site.url  # before anything is sent
        return "m" in [model.name for model in client.models()]


def test_variables_and_the_settings_file_name_the_server_and_its_key(shared, monkeypatch, data_dir):
    monkeypatch.setenv("SLACKWATER_PORT", str(shared.port))
    assert finds(shared) and finds(shared, url=shared.url + "/")

    (data_dir / "admin.key").write_text("an older key")
    file = data_dir / "settings.toml"
    file.write_text(f'host = "0.0.0.0"\nport = {free_port()}\nadmin-key = "{shared.admin_key}"')
    monkeypatch.setenv("SLACKWATER_CONFIG", str(file))
    assert finds(shared)  # The variable's port wins over the file's.

    monkeypatch.delenv("SLACKWATER_PORT")
    file.write_text(f"port = {shared.port}")
    assert finds(shared, key=shared.secret)


def test_the_admin_key_goes_to_no_other_address(shared, monkeypatch):
    monkeypatch.setenv("SLACKWATER_PORT", str(port := free_port()))
    with pytest.raises(SlackwaterError, match=f"SLACKWATER_API_KEY.*only to http://127.0.0.1:{port}"):
        Client(shared.url)
    monkeypatch.setenv("SLACKWATER_URL", shared.url)
    with pytest.raises(SlackwaterError, match="SLACKWATER_API_KEY"):
        Client()


def test_a_command_keeps_the_saved_key_on_this_machine(shared, monkeypatch, data_dir):
    monkeypatch.setenv("SLACKWATER_URL", "http://elsewhere.invalid")  # Making a client opens no connection.
    with pytest.raises(SlackwaterError, match="stays on this machine"):
        connect(Settings(data_dir=data_dir))
    monkeypatch.setenv("SLACKWATER_URL", shared.url)
    with connect(Settings(data_dir=data_dir)) as client:
        assert client.models()


def test_settings_are_read_only_for_what_is_not_given(shared, monkeypatch, data_dir):
    monkeypatch.setenv("SLACKWATER_PORT", "eighty")
    assert finds(shared, url=shared.url, key=shared.secret)
    with pytest.raises(SlackwaterError, match="SLACKWATER_PORT must be"):
        Client()
    monkeypatch.setenv("SLACKWATER_PORT", str(shared.port))
    (data_dir / "admin.key").unlink()
    with pytest.raises(SlackwaterError, match=r"no key in .*admin\.key"):
        Client()
