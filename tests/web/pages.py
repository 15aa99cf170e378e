from contextlib import contextmanager

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
expect.set_options(timeout=30_000)


@contextmanager
def watched_page(browser, server, **options):
    """A script error, a breach of the content policy or a request to another site fails the test."""
    faults = []
    with browser.new_context(**{"viewport": {"width": 1440, "height": 1000}, **options}) as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on(
            "console", lambda line: line.type == "error" and "Failed to load" not in line.text and faults.append(line)
        )
        context.on("request", lambda request: server.url not in request.url and faults.append(request.url))
        page = context.new_page()
        page.goto(server.url)
        yield page
    assert not faults
