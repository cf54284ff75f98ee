"""Where a job's files are kept: snapshots of its code, its output, and the bucket."""
