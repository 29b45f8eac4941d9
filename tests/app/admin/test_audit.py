"""The audit log names things as operators know them, and says only what changed."""

from slackwater.core.events import BATCH_EVENTS


def test_each_entry_says_what_changed_in_words(site_on_each_database):
    site = site_on_each_database

    def logged(method, path, body=None):
        site.admin.request(method, f"/admin/{path}", json=body).raise_for_status()
        return site.get("actions")[0]["action"]

    rules = {"name": "clé 🔑", "expires_at": 4102444800, "token_budget": 1250, "tier": None}
    created = logged("POST", "keys", {"account": "zoë", **rules})
    path = f"keys/{(key_id := site.get('keys')[-1]['id'])}"
    key = f"the key “clé 🔑” ({key_id}) of zoë"
    assert created == f"Created {key}, with expires_at 2100-01-01 00:00:00 UTC; token_budget 1,250"
    assert logged("PATCH", path, rules) == f"Left {key} unchanged"
    assert logged("PATCH", path, rules | {"models": ["m"]}) == f"Changed {key}: models from none to “m”"
    assert logged("POST", f"{path}/revoke") == f"Revoked {key}"
    assert logged("POST", f"{path}/revoke") == f"Did not revoke {key}: it was already revoked"

    account = {"weight": 1, "monthly_budget": 1250}
    assert logged("PATCH", "accounts/zoë", account) == "Changed the account zoë: monthly_budget from none to 1,250"

    controls = {"paused": True, "slack": 0.05}
    assert logged("PATCH", "models/m/controls", controls) == "Changed the controls of m: paused from false to true"
    assert logged("DELETE", "models/m/prices") == "Left the prices of m unchanged"
    logged("PUT", "models/m/prices", {"input": 1, "cached_input": 1, "output": 2})
    assert logged("PATCH", "models/m/prices", {"output": 2.5}) == "Changed the prices of m: output from 2 to 2.5"
    assert logged("DELETE", "models/m/prices") == "Removed the prices of m"

    new = {"account": "alice", "name": "jobs\n\0", "url": "http://127.0.0.1:1/", "event_types": BATCH_EVENTS}
    endpoint = site.admin.post("/admin/webhooks/endpoints", json=new).json()["id"]
    deleted = logged("DELETE", f"webhooks/endpoints/{endpoint}")
    assert deleted == rf"Deleted the endpoint “jobs\n\x00” ({endpoint}) of alice"
