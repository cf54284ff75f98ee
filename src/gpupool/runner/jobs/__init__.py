"""Builds a job's request, submits it, follows it and fetches its results."""
