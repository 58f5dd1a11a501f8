"""Headless Chromium, and what a person would read off the dashboard."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.system.harness import DEADLINE_SECONDS

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MISSING = "there is no Chromium on PATH; install one to test the dashboard"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=1000 * DEADLINE_SECONDS / 2)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, url, **options):
    """A page that must raise no error, break no rule of its policy and ask no other server."""
    context = browser.new_context(**{"viewport": {"width": 1280, "height": 900}, **options})
    context.set_default_timeout(1000 * DEADLINE_SECONDS / 2)
    page, problems, home = context.new_page(), [], url.partition("/?")[0]
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda asked: home not in asked.url and problems.append(asked.url))
    try:
        page.goto(url)
        yield page
    finally:
        context.close()
        assert not problems


def too_small_to_tap(page):
    """The visible controls that are under 44 px wide or high."""
    script = """(controls) => controls.filter((each) => Math.min(each.offsetWidth, each.offsetHeight) < 44)
        .map((each) => each.outerHTML)"""
    return page.locator(":is(button, input, select):visible").evaluate_all(script)


def traces(page, chart, name):
    """What a chart draws for one figure, or for the events: one trace for each run."""
    script = """([chart, name]) => (document.querySelector(`[data-chart="${chart}"] .plot`)?.data ?? [])
        .filter((trace) => trace.meta === name).map(({x, y, text}) => ({x, y, text}))"""
    return page.evaluate(script, [chart, name])
