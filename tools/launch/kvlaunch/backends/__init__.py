"""One module for each kind of cluster. Its `run(job)` returns the exit status of the job."""
