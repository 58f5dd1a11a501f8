"""Jobs and texts that the tests of every back end share."""

import os

import tomli_w

from tests.system.harness import write_job

SECRET = "a-secret-that-must-never-show"
AWKWARD = (
    'it\'s "quoted" $(touch owned) `touch owned` $HOME $$ \\n ; #SBATCH -N9\n#PBS -l x\nEND\n---\né: y\n'
)
"""It means something to a shell, to sbatch, to Kubernetes and to YAML."""
PROCESSOR = {
    name: value for name, value in os.environ.items() if name.startswith(("OPENBLAS_", "MKL_", "ATEN_"))
}
"""These choose kernels. A process that starts without them computes as another kind of processor would."""


def write_launch(folder, launch, **sections):
    """The tests' usual job, with a [launch] section. The checks that need torch are off unless it says."""
    path = write_job(folder, **sections)
    path.write_text(path.read_text() + tomli_w.dumps({"launch": {"check": False, **launch}}))
    return path


def split_recipe(job):
    """The recipe becomes a file that imports the model from a module beside it. Returns both."""
    recipe, module = job.with_name("recipes.py"), job.with_name("models.py")
    recipe.rename(module)
    recipe.write_text("from models import *\n")
    return recipe, module


def assert_no_secret_in(folder, *secrets):
    for path in folder.rglob("*"):
        if path.is_file():
            assert not any(secret.encode() in path.read_bytes() for secret in (SECRET, *secrets)), path
