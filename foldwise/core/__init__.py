"""Options, tables, run folders and metrics: what needs no torch."""
