"""Code that postprocess modules import. No config names it."""
