import pytest

from slackwater.cli.config import load_settings
from slackwater.cli.replicas import instance_name, plan_replicas
from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings


def plan(**flags):
    return plan_replicas(load_settings({"model": ["a", "b", "c"]} | flags, {}), "host/1")


def test_every_gpu_gets_a_replica_of_every_model_with_its_share_and_a_port():
    replicas = plan(devices=["0, 2", "cuda:2"], memory_share=["b=0.5"], worker_port="9000")
    assert [(each.name, each.device, each.port, each.memory_share) for each in replicas] == [
        ("host/1/cuda:0/a", "cuda:0", 9000, 0.25),
        ("host/1/cuda:0/b", "cuda:0", 9001, 0.5),
        ("host/1/cuda:0/c", "cuda:0", 9002, 0.25),
        ("host/1/cuda:2/a", "cuda:2", 9003, 0.25),
        ("host/1/cuda:2/b", "cuda:2", 9004, 0.5),
        ("host/1/cuda:2/c", "cuda:2", 9005, 0.25),
    ]
    assert {each.port for each in plan()} == {0}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"devices": ["0"], "device": "cpu"}, "not both"),
        ({"memory_share": ["d=0.5"]}, "names d"),
        ({"memory_share": ["a=0.5", "b=0.5"]}, "leave every model a part"),
        ({"memory_share": ["a=0.5", "b=0.5", "c=0.1"]}, "leave every model a part"),
        ({"memory_share": ["a=0"]}, "above 0"),
        ({"worker_port": "65534"}, "3 ports"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        plan(**flags)


def test_commands_that_run_together_have_different_names_and_get_them_again(tmp_path):
    settings = Settings(data_dir=tmp_path)
    with instance_name(settings) as first, instance_name(settings) as second:
        assert first != second
    with instance_name(settings) as again:
        assert again == first
