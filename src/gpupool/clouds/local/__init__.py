"""Pools on this machine."""
