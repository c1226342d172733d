"""A plain-PyTorch training harness for competitions and research."""

__version__ = "0.1.0"
