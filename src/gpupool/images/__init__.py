"""Turns an image into a recipe for its environment, a Dockerfile, or a cloud node's user-data."""
