"""Pools on machines that the user can log in to."""
