"""A folder on a job's PYTHONPATH. Python imports its `sitecustomize` as it starts."""
