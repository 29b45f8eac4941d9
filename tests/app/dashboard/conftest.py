"""The dashboard in headless Chromium, on a real gateway and store with scripted backends."""

from contextlib import ExitStack

import pytest

from tests.support.browser import chromium
from tests.support.dashboard import logged_in


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, site):
    """Opens a page of the dashboard, such as `batches?status=open`."""
    with ExitStack() as stack:
        yield lambda path="", of=site: stack.enter_context(logged_in(browser, of, path))
