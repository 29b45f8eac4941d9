import csv
import io
import json
import re

import pytest

from slackwater.core.models import Prices
from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.store.types import UsageRecord
from tests.support.services import wait_for
from tests.support.serving import slackwater

PRICES = "/admin/models/m/prices"


def test_cached_input_and_queued_tiers_are_discounted():
    prices, usage = (
        Prices(input=2, cached_input=0.5, output=8, queued_discount=0.25),
        Usage(3_000_000, 1_000_000, 500_000),
    )
    assert [prices.nanodollars(usage, tier) / 1e9 for tier in Tier] == [8.5, 6.375, 6.375]


def test_a_price_change_leaves_past_cost_alone_and_no_price_is_not_free(site_on_each_database):
    site = site_on_each_database
    site.worker()

    def batch_cost():
        site.finished(site.submit("a b"))
        (line,) = site.get("usage", by="model")
        return line["cost"], line["unpriced_requests"]

    assert batch_cost() == (None, 1)
    site.admin.put(PRICES, json={"input": 1000, "cached_input": 0, "output": 2000}).raise_for_status()
    assert batch_cost() == (pytest.approx(0.003), 1)
    site.admin.put(PRICES, json={"input": 10_000, "cached_input": 0, "output": 0, "queued_discount": 0})
    assert batch_cost() == (pytest.approx(0.023), 1)
    site.run({"prompt": "a"})
    wait_for(lambda: [line["cost"] for line in site.get("usage", by="tier")] == pytest.approx([0.023, 0.01]))
    assert site.get("usage", to="2020-01-01") == site.get("usage", by="", to="2020-01-01") == []


def test_names_stay_text_in_the_csv(site):
    for account, name in (("=HYPERLINK(1)", "@x"), ('Zoë, "the" team', " -1")):
        key, _ = site.store.keys.create(account, name=name)
        site.store.usage.add([UsageRecord(key, "m", Tier.SYNC, Usage(3, 1, 2))])
    text = site.admin.get("/admin/usage?by=account,key&format=csv").content.decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [(row["account"], row["key_name"], row["prompt_tokens"], row["cost"]) for row in rows] == [
        ("'=HYPERLINK(1)", "'@x", "3", ""),
        ('Zoë, "the" team', "' -1", "3", ""),
    ]
    assert "model" not in rows[0]


@pytest.mark.parametrize("query", ["by=colour", "from=yesterday", "from=2026-02-01&to=2026-01-01", "format=xls"])
def test_a_bad_report_is_refused_by_name(shared, query):
    assert (
        shared.admin.get(f"/admin/usage?{query}").json()["errors"][0]["message"].startswith(f"`{query.split('=')[0]}`")
    )


def test_the_commands_manage_keys_pause_the_queue_and_show_usage(site):
    def command(*arguments):
        done = slackwater(*arguments, SLACKWATER_URL=site.url, SLACKWATER_API_KEY=site.admin_key)
        return done.stdout or done.stderr

    secret = command("keys", "create", "team", "--name", "bot", "--flex", "--token-budget", 50, "--model", "m").strip()
    key = site.store.keys.authenticate(secret)
    assert (key.tier, key.models) == (Tier.FLEX, ("m",))
    site.store.usage.add([UsageRecord(key, "m", Tier.FLEX, Usage(1000, 0, 234))])
    assert f"{key.id} team bot budget spent 1,234" in " ".join(command("keys", "list").split())
    assert command("usage").splitlines()[1].split() == ["team", "m", "flex", "1", "1,000", "0", "234", "unknown"]
    assert "team,1,1000" in command("usage", "--by", "account", "--csv")
    assert "starts with key_" in command("keys", "revoke", secret)
    assert "Revoked" in command("keys", "revoke", key.id)
    assert site.store.keys.authenticate(secret) is None
    for verb, paused in (("pause", True), ("resume", False)):
        command(verb)
        assert json.loads(command("controls", "m"))["paused"] is paused


@pytest.mark.parametrize(
    ("period", "name"),
    [
        ("to=2020-01-31", r"start-to-2020-01-31"),
        ("from=2020-01-01", r"2020-01-01-to-\d{4}-\d\d-\d\d-partial"),
        ("from=2020-01-01&to=2999-01-01", r"2020-01-01-to-2999-01-01-partial"),
    ],
)
def test_the_csv_is_named_for_its_period(shared, period, name):
    disposition = shared.admin.get(f"/admin/usage?format=csv&{period}").headers["content-disposition"]
    assert re.fullmatch(rf'attachment; filename="slackwater-usage-{name}\.csv"', disposition)
