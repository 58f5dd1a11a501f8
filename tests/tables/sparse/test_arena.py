import subprocess
import sys


def test_a_process_that_holds_tables_can_fork():
    script = "import os; from paceline.tables.sparse.arena import Arena; held = [Arena(), Arena(), Arena()]"
    subprocess.run([sys.executable, "-c", f"{script}; os.fork() and os.wait()"], check=True)
