"""Reaches the agents of a stack's nodes, over SSH or on this machine."""
