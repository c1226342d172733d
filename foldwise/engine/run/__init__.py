"""A run from the opening of its folder to its result file."""
