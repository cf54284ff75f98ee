"""Drives Pulumi: finds its engine and its backend, runs it through the Automation API, and reads the result."""
