"""The page's buttons, in a real browser, on a written run folder."""

import pytest
from playwright.sync_api import expect

from paceline.checkpoint.run_folder import RunFolder
from paceline.dashboard.overview import ServiceView
from tests.dashboard.browser import opened, too_small_to_tap
from tests.dashboard.runs import served_page, write_checkpoint, write_launch, write_overview

A_MINUTE_LATER = """() => {
    const now = performance.now.bind(performance);
    performance.now = () => now() + 61000;
}"""


@pytest.fixture
def folder(tmp_path):
    write_launch(folder := RunFolder(str(tmp_path / "run")))
    write_overview(folder, step=10, stages=[ServiceView(service="trainer", replicas=1, unit="batches")])
    write_checkpoint(folder, 10)
    return folder


def test_checkpoint_now_says_that_the_step_is_saved_or_that_nothing_came(folder, browser):
    with served_page(folder) as (link, taken), opened(browser, link) as page:
        page.click("#checkpoint")
        expect(page.locator("#toast")).to_have_text("Step 10 is saved already.")
        expect(page.locator("#checkpoint")).to_be_enabled()

        write_overview(folder, step=12)
        expect(page.locator("#figures")).to_contain_text("Step12")
        page.click("#checkpoint")
        expect(page.locator("#toast")).to_have_text("A checkpoint is on its way.")
        assert page.is_disabled("#checkpoint") and taken == ["checkpoint"]
        page.evaluate(A_MINUTE_LATER)
        expect(page.locator("#toast")).to_contain_text("No checkpoint has come in 1m.")
        expect(page.locator("#checkpoint")).to_be_enabled()


def test_every_control_can_be_tapped_on_a_phone(folder, browser):
    phone = {"width": 360, "height": 700}
    with served_page(folder) as (link, _), opened(browser, link, viewport=phone) as page:
        expect(page.locator("#actions button:visible")).to_have_count(3)
        for name in ("scale", "stop"):
            page.click(f"#{name}")
            expect(page.locator(f"#{name}-dialog")).to_be_visible()
            assert not too_small_to_tap(page)
            page.click(f"#{name}-dialog button:not(.primary)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
