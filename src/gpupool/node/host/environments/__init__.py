"""Builds the Python environments and pulls the containers that jobs run in."""
