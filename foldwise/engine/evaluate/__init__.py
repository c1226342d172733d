"""Exact evaluation on any number of ranks, and its scoring."""
