"""Frames in a real Jupyter kernel."""

import json
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.support.serving import Serve, environment

NOTEBOOK = Path(__file__).parents[2] / "examples" / "classify_table.ipynb"


def kernel_environment(folder, **variables):
    return environment(IPYTHONDIR=folder / "ipython", **variables)


@pytest.mark.slow
def test_the_example_classifies_its_table_on_the_real_model(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(triaged.to_json(orient='split'))"))
    with Serve(tmp_path) as server:
        server.start()
        variables = kernel_environment(tmp_path, SLACKWATER_PORT=server.port, SLACKWATER_DATA_DIR=server.data_dir)
        NotebookClient(notebook, timeout=200).execute(cwd=tmp_path, env=variables)
        batches = server.request("GET", "/client/v4/accounts/any/ai/batches").json()["result"]["batches"]
    assert [batch["progress"]["total"] for batch in batches] == [1, 5]
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.data["text/plain"] for output in outputs if output.output_type == "display_data"] == [
        "5 of 6 rows answered, 0 reused, 1 failed.",
        "6 of 6 rows answered, 5 reused, 0 failed.",
    ]
    table = json.loads(outputs[-1].text)
    assert table["columns"] == ["subject", "body", "topic", "urgent", "cut", "error"]
    assert table["index"] == [101, 103, 102, 105, 106, 104]
    for _, _, topic, urgent, cut, error in table["data"]:
        assert topic in ("billing", "login", "delivery") and isinstance(urgent, bool) and not cut and error is None


def shown_until(kernel, wanted):
    """The bar's HTML, up to the first that has the `wanted` text."""
    shown = []
    while not (shown and wanted in shown[-1]):
        message = kernel.get_iopub_msg(timeout=120)
        if message["msg_type"] in ("display_data", "update_display_data"):
            shown.append(message["content"]["data"]["text/html"])
        if message["msg_type"] == "error":
            assert message["content"]["ename"] == "KeyboardInterrupt", message["content"]["traceback"]
    return shown


def test_a_cell_shows_what_holds_its_rows_and_resumes_after_an_interrupt(site, tmp_path):
    def pause(paused):
        site.admin.patch("/admin/models/m/controls", json={"paused": paused}).raise_for_status()

    pause(True)
    backend = site.worker()
    variables = {
        "SLACKWATER_URL": site.url,
        "SLACKWATER_API_KEY": site.secret,
        "SLACKWATER_DATA_DIR": tmp_path / "client",
    }
    cell = """
import polars as pl
from slackwater.client.frames import run_frame
run_frame("m", pl.DataFrame({"body": ["a", "b"]}), "{body}")
"""
    manager, kernel = start_new_kernel(cwd=tmp_path, env=kernel_environment(tmp_path, **variables))
    try:
        kernel.execute(cell, stop_on_error=False)
        held = shown_until(kernel, "Held since")[-1]
        assert '<progress value="0" max="2">' in held and "paused" in held
        manager.interrupt_kernel()
        shown_until(kernel, "Stopped with 0 of 2 rows done")
        pause(False)
        kernel.execute(cell)
        assert '<progress value="2" max="2">' in shown_until(kernel, "2 of 2 rows answered")[-1]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert sorted(backend.prompts) == ["a", "b"] and len(site.batches()) == 1
