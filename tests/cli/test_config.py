from dataclasses import fields
from pathlib import Path

import pytest

from slackwater.cli.config import HELP
from slackwater.core.config import flag_of, load_settings
from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text('port = 1\nslots = 2\nlease-s = 3\nmodel = "only"\ndata_dir = "~/here"')
    environment = {"SLACKWATER_CONFIG": str(file), "SLACKWATER_PORT": "10", "SLACKWATER_SLOTS": "20"}
    expected = Settings(port=100, slots=20, lease_s=3.0, model=("only",), data_dir=(Path.home() / "here").resolve())
    assert load_settings({"port": "100", "slots": None, "model": []}, environment) == expected


def test_a_variable_lists_with_commas_and_is_unset_when_empty():
    settings = load_settings({}, {"SLACKWATER_MODEL": "a, b,a", "SLACKWATER_PORT": ""})
    assert (settings.model, settings.port) == (("a", "b"), 8480)


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ({"port": "70000"}, {}, "--port must be a whole number from 0 to 65535, not '70000'."),
        ({}, {"SLACKWATER_SLOTS": "0"}, "SLACKWATER_SLOTS must be a whole number from 1"),
        ({"threads": "1.5"}, {}, "--threads must be a whole number"),
        ({"lease_s": "nan"}, {}, "--lease-s must be a number above 0"),
        ({"device": "tpu"}, {}, "--device must be auto, cpu, cuda or cuda:N"),
        ({"devices": ["0,tpu"]}, {}, "--devices must be GPU numbers"),
        ({"memory_share": ["m=half"]}, {}, "--memory-share must be MODEL=SHARE"),
        ({"role": "encode"}, {}, "--role must be both, prefill or decode"),
        (
            {"attach": ["m=http://127.0.0.1:1"]},
            {"SLACKWATER_ROLE": "decode"},
            "SLACKWATER_ROLE decode needs Slackwater's",
        ),
        ({"alias": ["lonely"]}, {}, "--alias must be NAME=MODEL"),
        ({}, {"SLACKWATER_MODEL": ","}, "SLACKWATER_MODEL must name at least one model."),
        ({"config": "/nowhere.toml"}, {}, "Cannot read the settings file /nowhere.toml"),
    ],
)
def test_a_bad_value_is_refused_by_the_name_it_was_given_under(flags, environment, message):
    with pytest.raises(StartupError) as refusal:
        load_settings(flags, environment)
    assert str(refusal.value).startswith(message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "did you mean port"),
        ("port =", "not valid TOML"),
        ("port = true", "port in .* must be a whole number"),
        ("host = 5", "host in .* must be text"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(StartupError, match=message):
        load_settings({"config": str(tmp_path / "file")}, {})


def test_a_refused_secret_is_not_repeated():
    with pytest.raises(StartupError) as refusal:
        load_settings({"admin_key": "hunter 2"}, {})
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("name", [field.name for field in fields(Settings)])
def test_every_setting_has_help_and_is_in_the_manual(name):
    assert HELP[name]
    assert f"`{flag_of(name)}`" in (Path(__file__).parents[2] / "docs/settings.md").read_text()
