"""The head's side of an agent: the queue, its members, and the jobs that it holds."""
