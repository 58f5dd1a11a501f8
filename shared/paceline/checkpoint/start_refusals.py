"""The two reasons for which a valid job is not started."""

from paceline.base.errors import InputError
from paceline.checkpoint.folder_lease import FolderLease
from paceline.checkpoint.run_folder import MODEL, RunFolder, Summary
from paceline.checkpoint.weights_file import WEIGHTS_FILE
from paceline.config.job import AnyJob

FINISHED = "this run has finished already; raise train.steps or train.epochs to continue it"


def finished_already(job: AnyJob, folder: RunFolder) -> Summary | None:
    summary, before = folder.read_summary(), folder.read_any_job()
    if not (
        summary
        and before
        and summary.state == "succeeded"
        and (job.train.length == before.train.length or not any(job.train.length))
    ):
        return None
    return summary if folder.files.exists(f"{MODEL}/{WEIGHTS_FILE}") else None


def already_running(folder: RunFolder, holder: FolderLease | None) -> InputError:
    where = f" (process {holder.pid} on {holder.host})" if holder else ""
    return InputError(
        f"{folder.location} is already running{where}. Use `paceline stop`, or choose another `out`."
    )
