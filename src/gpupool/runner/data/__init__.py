"""The client's side of a job's data: what users write, where each source lies, and volumes."""
