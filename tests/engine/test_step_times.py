import pytest

from slackwater.engine.step_times import Shape, StepTimes


def table():
    return StepTimes([1, 4, 8], [10.0, 13.0, 25.0], [2.0, 2.0, 4.0], kv_read_s=0.01, kv_pair_s=0.001)


def test_a_prediction_interpolates_rows_and_adds_attention_and_the_output_layer():
    assert table().predict_s(Shape(rows=6)) == pytest.approx(19)
    assert table().predict_s(Shape().plus(computed=100, count=2, sampled=True)) == pytest.approx(11 + 2 + 1 + 0.202)


def test_the_table_follows_real_steps_but_not_one_stall():
    times = table()
    times.observe(Shape(rows=4), 1000)
    assert times.predict_s(Shape(rows=4)) < 13.2
    for _ in range(200):
        times.observe(Shape(rows=4), 20)
    assert times.layers_s == pytest.approx([10, 20, 25], rel=0.01)
