from slackwater.engine.execution.memory import gpu_kv_bytes


def test_a_models_part_of_a_gpu_is_the_same_whichever_model_loads_first():
    total, weights, shares = 80e9, {"large": 16e9, "small": 2e9}, {"large": 0.75, "small": 0.25}

    def load(order):
        free, caches = total, {}
        for name in order:
            free -= weights[name]
            caches[name] = gpu_kv_bytes(free, total, weights[name], shares[name])
            free -= caches[name]
        return caches

    assert load(["large", "small"]) == load(["small", "large"]) == {"large": 38e9, "small": 16e9}


def test_a_cache_fits_in_what_another_program_leaves_of_a_gpu():
    assert 0 < gpu_kv_bytes(10e9, 80e9, 2e9, 1.0) < 10e9
