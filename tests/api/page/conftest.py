import pytest
from playwright.sync_api import expect

from tests.support.browsers import new_context
from tests.support.page import DESKTOP, PHONE, RemoteModel, Tab
from tests.support.search_engine import SearchEngine
from tests.support.server import Server


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A server whose models are remote, so that a test decides what they say and when."""
    folder, engine = tmp_path_factory.mktemp("site"), SearchEngine()
    with RemoteModel() as model:
        entries = (f'[models.{name}]\nurl = "{model.url}/v1"\n' for name in ("first", "second"))
        (folder / "models.toml").write_text("".join(entries) + '[routes]\ndefault = ["first"]')
        flags = [f"--searxng-url={engine.url}"]
        with Server(folder, *flags, HF_HUB_CACHE=folder / "hub").ready() as running:
            running.model = model
            yield running
    engine.stop()


@pytest.fixture
def model(site):
    site.model.say("Hello.")
    return site.model


@pytest.fixture
def visit(browser):
    """Opens a server's page as a new visitor, or in another tab `beside` one.

    The test fails if the page throws an error or asks another host for anything.
    """
    contexts, faults = [], []
    expect.set_options(timeout=90_000)

    def open_tab(server, beside=None, quota_bytes=None, **options):
        if not beside:
            contexts.append(new_context(browser, **options))
        page = (beside.context if beside else contexts[-1]).new_page()
        own = (server.url, f"blob:{server.url}")
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.on("pageerror", lambda error: faults.append(error.stack))
        if quota_bytes:  # Chromium remembers the free space at a site's first write.
            quota = {"origin": server.url, "quotaSize": quota_bytes}
            page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
        page.goto(server.url)
        return Tab(page)

    yield open_tab
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def tab(visit, site, model):
    return visit(site, viewport=DESKTOP).ready()


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def any_tab(request, visit, site, model):
    """A tab at each width, in which nothing may end up wider than the screen."""
    opened = visit(site, viewport=request.param).ready()
    yield opened
    for name in ("html", "#scroller"):
        assert opened.locator(name).evaluate("node => node.scrollWidth <= node.clientWidth")
