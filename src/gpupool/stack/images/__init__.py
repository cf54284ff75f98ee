"""Baked machine images and pushed containers: what goes into one, making it, and listing and removing them."""
