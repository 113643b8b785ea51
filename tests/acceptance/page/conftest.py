"""One box and one Chromium for all the page's tests."""

import shutil

import pytest

from haloq.api import Client
from support.models import tiny_model
from support.page import PageRoutes
from support.service import PATIENCE_SECONDS, Haloq
from support.shared import skip_unless_ci


class Box:
    def __init__(self, haloq):
        options = ["--model", tiny_model("granitemoe"), "--name", "tiny", "--threads", 1]
        self.haloq, self.command = haloq, haloq.start("serve", "--port", 0, *options)
        self.url = PageRoutes(self.command.wait_for(r"serving (http\S+/v1)")[1]).url
        self.redis_url = self.command.wait_for(r"embedded Redis is at (unix:[\w/.%-]+)")[1]
        self.client = Client(self.redis_url)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_unless_ci("the page's tests need `chromium` on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def box(browser, tmp_path_factory):
    with Haloq(tmp_path_factory.mktemp("box")) as haloq:
        yield Box(haloq)


@pytest.fixture
def tab(browser):
    """A test fails if the page throws, breaks its own policy or leaves this machine."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(PATIENCE_SECONDS * 1000)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda line: "style-src" in line.text and faults.append(line.text))
    context.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
    yield context.new_page()
    context.close()
    assert faults == []
