"""Code that models import. No config names it."""
