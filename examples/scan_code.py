"""A code-scanning agent: queue a repository's files under one prompt, and be told by webhook when they are read.

    SLACKWATER_API_KEY=... python examples/scan_code.py MODEL FOLDER

The files share the prompt's KV cache, and run only in capacity that live traffic leaves. The receiver listens on
loopback, so use the admin key, or start the server with --webhook-allow 127.0.0.1.
"""

import base64
import os
import secrets
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
from standardwebhooks import Webhook, WebhookVerificationError

PROMPT = "You review source code for security flaws. Report the worst that you are sure of in the file, or none."
FINDING = {
    "type": "object",
    "properties": {"severity": {"enum": ["low", "medium", "high"]}, "problem": {"type": "string", "maxLength": 100}},
    "required": ["severity", "problem"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {"findings": {"type": "array", "items": FINDING, "maxItems": 3}},
    "required": ["findings"],
    "additionalProperties": False,
}
SECRET = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


class Receiver(BaseHTTPRequestHandler):
    ended = False

    def do_POST(self) -> None:
        try:
            event = Webhook(SECRET).verify(self.rfile.read(int(self.headers["content-length"])), dict(self.headers))
        except WebhookVerificationError:
            return self.send_error(400)
        Receiver.ended |= not event["type"].endswith(".queued")
        self.send_response_only(204)
        return self.end_headers()


def review(path: Path) -> dict[str, object]:
    return {
        "messages": [
            {"role": "system", "content": PROMPT},
            {"role": "user", "content": path.read_text(errors="replace")},
        ],
        "response_format": {"type": "json_schema", "json_schema": SCHEMA},
        "temperature": 0,
        "external_reference": str(path),
    }


def main(model: str, folder: str) -> None:
    url = f"{os.environ.get('SLACKWATER_URL', 'http://127.0.0.1:8480')}/client/v4/accounts/any/ai/run/{model}"

    def call(body: dict[str, object]) -> dict:
        answer = httpx.post(
            url, json=body, headers={"authorization": f"Bearer {os.environ['SLACKWATER_API_KEY']}"}, timeout=120
        ).json()
        return answer["result"] or sys.exit(answer["errors"][0]["message"])

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        webhook = {"webhook_url": f"http://127.0.0.1:{receiver.server_port}", "webhook_secret": SECRET}
        batch = call(
            {"queueRequest": True, "requests": [review(path) for path in sorted(Path(folder).rglob("*.py"))], **webhook}
        )
        while not Receiver.ended:
            receiver.handle_request()
    for item in call({"request_id": batch["request_id"]})["responses"]:
        if not (report := item["result"].get("response")):
            print(
                f"{item['external_reference']}: not read: {item.get('error', {}).get('message', 'the answer was cut')}"
            )
            continue
        for finding in report["findings"] or [{"severity": "clean", "problem": "nothing found"}]:
            print(f"{item['external_reference']}: {finding['severity']}: {finding['problem']!r}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
