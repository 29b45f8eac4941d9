import pytest

from slackwater.cli.replicas import instance_name, on_demand_share, plan_on_demand, plan_replicas
from slackwater.core.config import load_settings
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
    ("flags", "groups"),
    [
        ({"devices": ["4,5,6,7"]}, [("cuda:4", "cuda:5"), ("cuda:6", "cuda:7")]),
        ({"device": "cpu"}, [("cpu", "cpu")]),
        ({}, [("auto", "auto:1")]),
        ({"device": "cuda:3", "nnodes": "2", "master_addr": "127.0.0.1"}, [("cuda:3",)]),
    ],
)
def test_a_replica_of_two_ranks_takes_a_device_for_each_that_is_on_this_host(flags, groups):
    assert [each.rank_devices for each in plan(model=["a"], tensor_parallel="2", **flags)] == groups


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"devices": ["0"], "device": "cpu"}, "not both"),
        ({"memory_share": ["d=0.5"]}, "names d"),
        ({"memory_share": ["a=0.5", "b=0.5"]}, "leave every model a part"),
        ({"memory_share": ["a=0.5", "b=0.5", "c=0.1"]}, "leave every model a part"),
        ({"memory_share": ["a=0"]}, "above 0"),
        ({"on_demand": ["x"], "memory_share": ["a=0.5", "b=0.3", "c=0.2"]}, "leave every model a part"),
        ({"on_demand": ["x"], "memory_share": ["x=0.5"]}, "get what each --model leaves"),
        ({"on_demand": ["a"]}, "both on demand and always on"),
        ({"on_demand": ["x"], "role": "decode"}, "--on-demand does not work with --role"),
        ({"on_demand": ["x"], "tensor_parallel": "2", "nnodes": "2", "master_addr": "127.0.0.1"}, "with --nnodes"),
        ({"worker_port": "65534"}, "3 ports"),
        ({"tensor_parallel": "2", "devices": ["0,1,2"]}, "list a multiple of 2"),
        ({"tensor_parallel": "2", "device": "cuda:1"}, "list them in --devices"),
        ({"expert_parallel": True}, "also set --tensor-parallel"),
        ({"tensor_parallel": "2", "model": [], "attach": ["m=http://127.0.0.1:1"]}, "attached server"),
        ({"tensor_parallel": "3", "nnodes": "2"}, "multiple of 2"),
        ({"tensor_parallel": "2", "node_rank": "1"}, "below --nnodes"),
        ({"tensor_parallel": "2", "nnodes": "2"}, "set --master-addr"),
        ({"tensor_parallel": "2", "nnodes": "2", "master_addr": "127.0.0.1"}, "one model"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        plan(**flags)


def test_on_demand_models_together_get_one_share_and_one_port_on_each_group_of_devices():
    flags = {"model": ["a"], "on_demand": ["x", "y", "z"], "devices": ["0,1,2,3"], "tensor_parallel": "2"}
    settings = load_settings(flags | {"worker_port": "9000"}, {})
    assert [each.memory_share for each in plan_replicas(settings, "host")] == [0.5, 0.5]
    assert [
        (each.name, each.port, each.memory_share, each.rank_devices) for each in plan_on_demand(settings, "host")
    ] == [
        ("host/cuda:0/on-demand", 9002, 0.5, ("cuda:0", "cuda:1")),
        ("host/cuda:2/on-demand", 9003, 0.5, ("cuda:2", "cuda:3")),
    ]


@pytest.mark.parametrize(
    ("flags", "always_on", "share"),
    [
        ({"on_demand": ["x"]}, [], 1),
        ({"model": ["a"]}, ["a"], None),
        ({"model": ["a"], "memory_share": ["a=0.7"]}, ["a"], 0.3),
    ],
)
def test_on_demand_models_get_what_the_others_leave_and_bring_no_default_model(flags, always_on, share):
    settings = load_settings(flags, {})
    assert (settings.always_on, on_demand_share(settings)) == (always_on, share)


def test_commands_that_run_together_have_different_names_and_get_them_again(tmp_path):
    settings = Settings(data_dir=tmp_path)
    with instance_name(settings) as first, instance_name(settings) as second:
        assert first != second
    with instance_name(settings) as again:
        assert again == first
