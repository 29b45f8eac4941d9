"""`slackwater bench` against a real gateway, as a queue and as a plain OpenAI server."""

import json

import pytest

from tests.support.serving import slackwater


@pytest.mark.parametrize(("prefix", "backlog"), [("", "queued batches"), ("/client/v4/accounts/a/ai/v1", "no queue")])
def test_bench_writes_a_table_json_and_a_plot_and_leaves_no_work(site, tmp_path, prefix, backlog):
    site.worker(token_s=0.002, slots=8)
    flags = ["--requests", 12, "--rounds", 2, "--alone-s", 1, "--out", tmp_path / "run"]
    done = slackwater("bench", "--url", site.url + prefix, *flags, SLACKWATER_API_KEY=site.secret)
    assert done.returncode == 0, done.stderr
    assert backlog in done.stderr
    assert "Sync tax" in done.stdout
    figures = json.loads((tmp_path / "run.json").read_text())
    assert figures["queued_tokens_per_s"]["alone"] > 0
    assert [replay["refused"] for replay in figures["replays"].values()] == [0, 0, 0]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    batches = site.http.get(f"{site.ai}/batches").json()["result"]["batches"]
    assert not any(batch["progress"]["pending"] for batch in batches)


def test_a_wrong_key_gives_one_sentence(site):
    done = slackwater("bench", "--url", site.url, SLACKWATER_API_KEY="wrong")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "401" in done.stderr


def test_live_url_takes_the_sync_requests_with_a_key_of_its_own(site, tmp_path):
    site.worker(token_s=0.002, slots=8)
    flags = ["--url", site.url, "--requests", 4, "--rounds", 1, "--alone-s", 1, "--no-noise", "--out", tmp_path / "run"]
    live = ["--live-url", f"{site.url}/client/v4/accounts/a/ai/v1"]
    assert "401" in slackwater("bench", *flags, *live, SLACKWATER_API_KEY=site.secret).stderr
    keys = {"SLACKWATER_API_KEY": site.secret, "SLACKWATER_LIVE_API_KEY": site.secret}
    assert "A trial request failed" in slackwater("bench", *flags, *live, "--live-model", "none", **keys).stderr
