"""What `slackwater serve` prints once it can answer."""

import json
import shlex
import textwrap
from collections.abc import Sequence
from urllib.parse import quote

from slackwater.core.local_server import admin_key_path, local_url
from slackwater.core.settings import FIRST_RUN_MODEL, Settings

_FIRST_RUN_NOTE = """
This is a first-run model: it is small enough to start anywhere, and its answers are poor.
Serve a real one with --model NAME.
"""
_EXAMPLES: dict[str, list[dict[str, object]]] = {
    "generate": [
        {"prompt": prompt, "max_tokens": 32}
        for prompt in ("What is the capital of France?", "Name a fruit.", "Name a river.")
    ],
    "embed": [{"text": text} for text in ("Paris is in France.", "A pear.", "A river.")],
    "rerank": [{"query": query, "contexts": [{"text": "A pear."}, {"text": "Paris."}]} for query in ("city", "fruit")],
}


def banner(
    settings: Settings, models: Sequence[str], admin_key: str, task: str = "generate", warnings: Sequence[str] = ()
) -> str:
    """`task` is the task of the first model, which the example commands call."""
    question, *batch = _EXAMPLES[task]
    url = local_url(settings)
    run_url = f"{url}/client/v4/accounts/local/ai/run/{quote(models[0], safe='/@')}"
    if settings.admin_key is None:
        key, shown_key = admin_key, f"{admin_key}  (saved in {admin_key_path(settings)})"
    else:
        # Output ends up in logs, and an operator who chose the key has it already.
        key, shown_key = "$SLACKWATER_ADMIN_KEY", "the one you set; the commands below read SLACKWATER_ADMIN_KEY"
    headers = f"""-H "Authorization: Bearer {key}" -H 'Content-Type: application/json'"""

    def curl(query: str, body: str) -> str:
        return f"curl -sS {shlex.quote(run_url + query)} {headers} -d {body}"

    ask = curl("", shlex.quote(json.dumps(question)))
    submit = curl("?queueRequest=true", shlex.quote(json.dumps({"requests": batch})))
    poll = curl("", r'"{\"request_id\": \"$ID\"}"')
    notes = [f"\n{textwrap.fill(f'Warning: {each}', 100, break_on_hyphens=False)}\n" for each in warnings]
    notes += [_FIRST_RUN_NOTE] * (FIRST_RUN_MODEL in models)
    listed = ", ".join(model + " (on demand)" * (model in settings.on_demand) for model in models)
    return f"""
Slackwater is ready.

  URL        {url}  (API reference at {url}/docs)
  Dashboard  {url}/dashboard
  Admin key  {shown_key}
  Model      {listed}
{"".join(notes)}
Ask and wait for the answer:

  {ask}

Queue a batch:

  ID=$({submit} | grep -Eo '[0-9a-f-]{{36}}' | head -1)

Poll it until the answer has "responses":

  {poll}

Ctrl-C stops Slackwater."""
