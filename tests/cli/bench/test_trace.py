import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.cli.bench import trace
from slackwater.cli.bench.trace import Arrival
from slackwater.core.errors import SlackwaterError

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:50.0000000,96,9\n"
)


def read(folder, text, count=100):
    (folder / "trace").write_bytes(text if isinstance(text, bytes) else text.encode())
    return trace.read(folder / "trace", count)


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        AZURE.replace("2023-11-16", "16.11.2023").replace("374", "3.74E+02"),
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        AZURE.replace(",", ";").lower(),
        AZURE.replace(",", "\t").replace("-", "/"),
        "Our traffic, November\n,,\n" + AZURE.replace("\n", "\n\n"),
        AZURE.replace("ContextTokens", '"Context Tokens"').replace(",374", ', "374.0"').replace(" 18", "T18"),
    ],
)
def test_azures_format_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == [Arrival(0, 374, 44), Arrival(3.5, 96, 9)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (AZURE.replace("2023-11-16", "01/02/2023"), "Line 2 .* only one way"),
        (AZURE.replace(",96,", ",96.000,"), "Line 3 .* whole token counts"),
        (AZURE.replace("Generated", "Other"), "needs the columns"),
        (AZURE.encode("utf-16"), "save it as UTF-8"),
        ('{"timestamp": 0}', "Line 1 .* input_length"),
    ],
)
def test_an_unreadable_trace_names_the_cause(tmp_path, text, cause):
    with pytest.raises(SlackwaterError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize("count", ['"1,313"', "1.313", "1 313"])
def test_a_count_may_have_a_thousands_separator(tmp_path, count):
    assert read(tmp_path, AZURE.replace("374", count))[0].prompt_tokens == 1313


def test_mooncakes_equal_timestamps_are_spread_and_its_prefix_blocks_scale(tmp_path):
    rows = [
        {"timestamp": at, "input_length": 1024, "output_length": 1, "hash_ids": [0, at]} for at in (0, 0, 3000, 9000)
    ]
    arrivals = trace.scale_lengths(read(tmp_path, "\n".join(map(json.dumps, rows)), 3), 1 / 16, 1 / 16)
    assert arrivals == [
        Arrival(0, 64, 2, (0, 0), 32),
        Arrival(1.5, 64, 2, (0, 0), 32),
        Arrival(3, 64, 2, (0, 3000), 32),
    ]


def test_the_synthetic_trace_follows_its_seed():
    assert trace.synthetic(20, 1) == trace.synthetic(20, 1) != trace.synthetic(20, 2)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, len(AZURE)), st.text('{}",;\n\x00 -.:9eT', max_size=4))
def test_a_damaged_trace_is_read_or_refused(tmp_path_factory, at, damage):
    try:
        arrivals = read(tmp_path_factory.getbasetemp(), AZURE[:at] + damage + AZURE[at + 1 :])
    except SlackwaterError as error:
        assert "trace" in str(error)
    else:
        assert 0 == arrivals[0].at_s < arrivals[1].at_s
