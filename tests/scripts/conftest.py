from tests.system.conftest import faults  # noqa: F401
