"""Gathers what a job takes along: its call, its code and its environment."""
