"""Several runs on one page, in a real browser."""

import re

from PIL import Image
from playwright.sync_api import expect

from paceline.checkpoint.checks_record import Parent
from paceline.checkpoint.run_folder import PARENT
from paceline.dashboard.events import RunEvent, RunEvents
from tests.dashboard.browser import opened, too_small_to_tap, traces
from tests.dashboard.runs import line_of, pin, viewer, write_run
from tests.system.harness import wait_until

MARKUP = '<img src="x" onerror="document.title = 1"><a href="/">link</a>'


def test_finished_runs_are_compared_and_what_they_hold_stays_text(tmp_path, browser):
    fault = {"file": MARKUP.replace("/", ""), "line": 3, "reason": MARKUP}
    lines = [line_of(step, 50.0 if step == 12_345 else None) for step in range(1, 30_001)]
    one = write_run(tmp_path / "<b>one", lines, skipped_records=1, data={"bad_records": [fault]})
    one.files.write("samples/step-00000010.txt", MARKUP.encode())
    one.files.write(
        "marks.json", RunEvents(marks=[RunEvent(kind="kill", time=0, step=15_000, text=MARKUP)]).dump()
    )
    write_run(tmp_path / "two", [line_of(step, 2.0) for step in range(1, 101)])
    (tmp_path / "two/samples").mkdir()
    Image.new("RGB", (24, 16)).save(tmp_path / "two/samples/step-00000100.png")

    with viewer(one.location, tmp_path / "two") as url, opened(browser, url) as page:
        long, short = wait_until(lambda: traces(page, "loss", "loss"), "the curves were drawn")
        assert (len(long["x"]) <= 500, short["y"]) == (True, [2] * 100)
        expect(page.locator("#actions")).to_be_hidden()
        for part in ("#sample", "#bad-records", "#events"):
            expect(page.locator(part)).to_contain_text(MARKUP)
        page.locator("[data-chart=loss] .overplot .point").hover(force=True)
        expect(page.locator("[data-chart=loss] .hovertext")).to_contain_text(MARKUP)
        assert page.locator("main img, main a, main b").count() == 0

        plot = page.locator("[data-chart=loss] .nsewdrag").bounding_box()
        page.mouse.move(plot["x"] + 0.400 * plot["width"], plot["y"] + 100)
        page.mouse.down()
        page.mouse.move(plot["x"] + 0.415 * plot["width"], plot["y"] + 100, steps=3)
        page.mouse.up()
        wait_until(lambda: 50 in traces(page, "loss", "loss")[0]["y"], "zooming showed the spike's own step")
        page.click("#by-seconds")
        wait_until(lambda: traces(page, "loss", "loss")[1]["x"][-1:] == [25], "the axis showed time")

        page.get_by_role("button", name="two").click()
        expect(page.locator("#sample img")).to_have_js_property("naturalWidth", 24)
        page.set_viewport_size({"width": 360, "height": 700})
        wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360, "it fitted a phone")


def test_runs_side_by_side_with_a_late_plotly_and_on_a_phone(tmp_path, browser):
    for name, lr in {"one": 0.005, "two": 0.002}.items():
        folder = write_run(tmp_path / name, [line_of(step, lr=lr) for step in range(1, 101)])
        pin(folder, optimizer={"lr": lr})
    with viewer(tmp_path / "one", tmp_path / "two") as url, opened(browser, url) as page:
        held = []
        page.route("**/plotly.min.js", lambda route: held.append(route))
        page.reload(wait_until="commit")
        expect(page.locator("#differences tbody tr")).to_have_text(["optimizer.lr0.0050.002"])
        page.get_by_role("button", name="two").press("Enter")
        held[0].continue_()
        page.unroute("**/plotly.min.js")
        expect(page.locator("[data-chart=lr] .ytick").last).to_have_text(re.compile(r"^[45]e.3$"))
        expect(page.get_by_role("button", name="two")).to_be_focused()
        expect(page.locator("#settings")).to_contain_text("optimizer.lr0.002")

        page.set_viewport_size({"width": 360, "height": 700})
        page.reload()
        expect(page.locator("#name")).to_have_text("two")
        assert page.locator("#runs th:visible").all_inner_texts() == ["Run", "State", "Steps", "Loss"]
        assert not too_small_to_tap(page)


def test_a_fork_names_its_parent_and_is_drawn_beside_it(tmp_path, browser):
    name = "a_parent_whose_name_is_much_wider_than_a_phone"
    parent = write_run(tmp_path / name, [line_of(step, 3.0) for step in range(1, 51)])
    fork = write_run(tmp_path / "fork", [line_of(step, 3.0 if step <= 20 else 2.0) for step in range(1, 31)])
    fork.files.write(PARENT, Parent(run=parent.location, step=20).dump())
    with viewer(fork.location) as url, opened(browser, url, viewport={"width": 360, "height": 700}) as page:
        expect(page.locator("#figures")).to_contain_text(f"Forked from{name} at step 20")
        drawn = wait_until(lambda: traces(page, "loss", "loss"), "the curves were drawn")
        assert [each["y"] for each in drawn] == [[3] * 20 + [2] * 10, [3] * 50]
        expect(page.locator("#legend")).to_contain_text(name)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
