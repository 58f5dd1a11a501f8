"""What any program needs: errors, retries, threads and tasks, safe output, and the loading of user code."""
