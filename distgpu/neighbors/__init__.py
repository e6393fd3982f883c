"""Graphs of nearest neighbours, and duplicates."""
