"""Leak guards: the record of the rows that a model has learnt from, and the search for validation rows in it."""
