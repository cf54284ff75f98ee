"""One MLflow run for all of a job's ranks."""
