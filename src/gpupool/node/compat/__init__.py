"""Every use that jobs make of a library's private parts, in one module for each library.

Importing these modules imports neither torch nor Ray.
"""
