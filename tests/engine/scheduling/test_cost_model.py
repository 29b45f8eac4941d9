import pytest

from slackwater.engine.scheduling.cost_model import BatchShape, CostModel


def table():
    return CostModel([1, 4, 8], [10.0, 13.0, 25.0], [2.0, 2.0, 4.0], kv_read_s=0.01, kv_pair_s=0.001)


def test_a_prediction_interpolates_tokens_and_adds_attention_and_the_output_layer():
    assert table().predict_s(BatchShape(tokens=6)) == pytest.approx(19)
    assert table().predict_s(BatchShape().plus(computed=100, count=2, sampled=True)) == pytest.approx(
        11 + 2 + 1 + 0.202
    )


def test_the_table_learns_a_new_shape():
    costs = table()
    for tokens, seconds in [(1, 10), (4, 20), (8, 25)] * 600:
        costs.observe(BatchShape(tokens), seconds)
    assert [costs.predict_s(BatchShape(tokens)) for tokens in (1, 4, 8)] == pytest.approx([10, 20, 25], rel=0.02)


def test_a_slow_spell_of_lone_steps_does_not_make_piggybacked_tokens_look_free():
    costs = table()
    for _ in range(100):
        costs.observe(BatchShape(tokens=1), 20)
    assert costs.predict_s(BatchShape(tokens=4)) == pytest.approx(26, rel=0.02)
