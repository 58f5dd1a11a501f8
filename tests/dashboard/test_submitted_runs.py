"""A job that a scheduler has, as the page and `paceline status` see it from its run folder."""

from playwright.sync_api import expect

from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.checkpoint.run_records import RunRecords
from paceline.dashboard.overview import MemberView
from tests.dashboard.browser import opened
from tests.dashboard.runs import (
    pin,
    served_page,
    write_checkpoint,
    write_launch,
    write_overview,
    write_submission,
)
from tests.system.harness import paceline


def test_a_submitted_job_is_pending_and_resumes_on_its_scheduler(tmp_path, browser):
    folder = pin(RunFolder(str(tmp_path / "run")))
    first = write_submission(folder, id="41")
    resume = f"checkpoint of step 10 with paceline run {folder.location}/job.toml --on slurm"
    with served_page(folder) as (url, _), opened(browser, url) as page:
        state, banner = page.locator("#state"), page.locator("#banner")
        expect(banner).to_contain_text("It was submitted to slurm as job 41, and has not started.")
        expect(state).to_have_text("pending")

        write_checkpoint(folder, 10)
        write_overview(folder, step=14, members=[MemberView(service="trainer", id="t", host="h", pid=1)])
        write_launch(folder, first.name, step=14)
        first.update(folder, ending="stopped", reason="NODE_FAIL", is_released=True)
        expect(state).to_have_text("interrupted")
        expect(banner).to_contain_text(resume)
        assert "interrupted at step 14, and resumes from step 10" in paceline("status", folder.location)

        folder.write_summary(Summary(state="failed", steps=14, error="an earlier error"))
        second = write_submission(folder, id="42")
        expect(banner).to_contain_text("as job 42")
        expect(state).to_have_text("pending")
        expect(page.locator("#members")).to_be_hidden()

        second.update(folder, ending="failed", reason="no such partition", is_released=True)
        expect(banner).to_contain_text("no such partitionIt failed before it started on slurm.")
        expect(banner).to_contain_text(resume)
        assert paceline("status", folder.location).startswith("failed on slurm, as job 42")


def test_a_run_that_was_last_launched_here_resumes_here(tmp_path):
    folder = pin(RunFolder(str(tmp_path / "run")))
    write_submission(folder, id="41", ending="stopped")
    write_launch(folder, state="stopped")
    assert RunRecords.read(folder).resume_command(folder) == f"paceline run {folder.location}/job.toml"
