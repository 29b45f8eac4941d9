"""Other people's clients against the real service, all on loopback. `make test-clients` installs and runs them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.services import TOOLS
from tests.support.serving import MODEL, Serve, environment

HERE, INSTALLED = Path(__file__).parent, TOOLS / "clients"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WORKERD = """
using Workerd = import "/workerd/workerd.capnp";
const config :Workerd.Config = (services = [
  (name = "main", worker = (
    modules = [(name = "worker.js", esModule = embed "worker.js"),
               (name = "slackwater-ai.js", esModule = embed "slackwater-ai.js")],
    compatibilityDate = "2025-01-01", globalOutbound = "ai",
    bindings = [(name = "MODEL", text = "{model}"), (name = "AI", wrapped = (
      moduleName = "cloudflare-internal:ai-api", innerBindings = [(name = "fetcher", service = "ai")]))])),
  (name = "ai", external = (address = "127.0.0.1:{port}", http = (
    injectRequestHeaders = [(name = "authorization", value = "Bearer {key}")]))),
]);
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serve(
        tmp_path_factory.mktemp("serve"), "--model", MODEL, "--model", EMBEDDER, "--alias", f"@cf/chat={MODEL}"
    ) as server:
        server.start()
        yield server


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-9000:] + done.stderr[-4000:]


def about(server):
    return {"URL": server.url, "KEY": server.key, "MODEL": MODEL, "EMBEDDER": EMBEDDER}


def test_cloudflares_npm_package_and_ai_provider(server):
    run("node", shutil.copy(HERE / "node.mjs", INSTALLED), cwd=INSTALLED, **about(server))


def test_the_binding_and_its_stand_in_in_workerd(server, tmp_path):
    for file in (HERE / "worker.js", HERE.parents[1] / "examples/slackwater-ai.js"):
        shutil.copy(file, tmp_path)
    (tmp_path / "config.capnp").write_text(WORKERD.format(model=MODEL, port=server.port, key=server.key))
    run(INSTALLED / "node_modules/.bin/workerd", "test", "config.capnp", cwd=tmp_path)


@pytest.mark.parametrize(
    ("client", "mode"),
    [("inspect_ai", "chat"), ("inspect_ai", "responses"), ("autobatcher", "24h"), ("autobatcher", "flex")],
)
def test_a_batching_client_gets_its_answers_from_the_queue(server, tmp_path, client, mode):
    before = server.request("GET", "/admin/batches").json()
    venv = INSTALLED / (client if client == "autobatcher" else "venv")
    run(venv / "bin/python", HERE / "python.py", client, mode, cwd=tmp_path, **about(server))
    assert len(server.request("GET", "/admin/batches").json()) > len(before)


@pytest.mark.parametrize(
    ("client", "api"),
    [
        *(("litellm", api) for api in ("openai", "anthropic")),
        *((client, api) for client in ("langchain", "pydantic_ai") for api in ("openai", "responses", "anthropic")),
    ],
)
def test_a_framework_gets_text_structured_answers_and_tool_calls(server, tmp_path, client, api):
    python = INSTALLED / "frameworks/bin/python"
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    run(python, HERE / "frameworks.py", client, api, cwd=tmp_path, **offline, **about(server))


def test_lm_evaluation_harness_scores_as_with_transformers(server, tmp_path):
    def evaluate(backend, arguments, **variables):
        flags = ["--tasks", "facts", "--include_path", ".", "--batch_size", "4", "--device", "cpu", "--log_samples"]
        command = [INSTALLED / "lm-eval/bin/lm_eval", "--model", backend, "--model_args", arguments, *flags]
        offline = {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_DATASETS_CACHE": tmp_path / "cache"}
        run(*command, "--output_path", tmp_path / backend, cwd=HERE / "lm_eval_task", **offline, **variables)
        (results,), (samples,) = (list((tmp_path / backend).rglob(name)) for name in ("results*", "samples*"))
        scores = json.loads(results.read_text())["results"]["facts"]
        choices = [choice for line in samples.read_text().splitlines() for choice in json.loads(line)["filtered_resps"]]
        return (scores["acc,none"], scores["acc_norm,none"]), [float(logprob) for logprob, _ in choices]

    ours = evaluate(
        "local-completions", f"model={MODEL},base_url={server.url}/v1/completions", OPENAI_API_KEY=server.key
    )
    theirs = evaluate("hf", f"pretrained={MODEL},dtype=float32")
    assert ours[0] == theirs[0]
    assert len(ours[1]) == 30 and ours[1] == pytest.approx(theirs[1], rel=0.02, abs=0.05)


def test_schemathesis_finds_no_server_error(database_url, start, tmp_path):
    """No tasks process runs and no image is fetched, so no URL that it invents is ever called."""
    site = start(database_url=database_url, webhook_timeout_s=0.001)
    site.worker(context_length=64)
    site.finished(batch := site.submit("a"))
    known = {"path.model": "m", "body.model": "m", "header.cf-consn-model-id": "m", "path.request_id": batch}
    (tmp_path / "schemathesis.toml").write_text(
        "[parameters]\n" + "".join(f'"{k}" = "{v}"\n' for k, v in known.items())
    )
    flags = (
        "--checks not_a_server_error --max-examples 25 --seed 0 --phases examples,coverage,fuzzing --exclude-path-regex"
    )
    unanswerable = r"/health/ready|/v1/webhook_endpoints/.*/test|/drain"  # They are 503 here, or would stop the worker.
    command = [INSTALLED / "venv/bin/schemathesis", "run", f"{site.url}/openapi.json", *flags.split(), unanswerable]
    run(*command, "--header", f"authorization: Bearer {site.admin_key}", cwd=tmp_path)
