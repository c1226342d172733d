"""Code that datasets and prepare modules import. No config names it."""
