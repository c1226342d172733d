"""Code that metrics import. No config names it."""
