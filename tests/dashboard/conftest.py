import shutil
from contextlib import ExitStack

import pytest

from tests.dashboard.viewing import viewing


@pytest.fixture(scope="module")
def browser():
    """No longer than its module, since Playwright keeps an event loop running on this thread."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        # With no name to be found, the page has to work offline, and the browser can contact nothing else.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--disable-gpu"])


@pytest.fixture
def show(browser):
    """Gives a page with the dashboard of some folders. Nothing may go wrong in it, or leave its server."""
    with ExitStack() as stack:
        faults = []

        def show(*folders, **options):
            address = stack.enter_context(viewing(*folders))
            page = stack.enter_context(browser.new_context(**options)).new_page()
            page.on("pageerror", faults.append)
            page.on("dialog", faults.append)
            page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
            page.on("request", lambda asked: address.origin in asked.url or faults.append(asked.url))
            page.goto(address.link)
            return page

        yield show
        assert not faults
