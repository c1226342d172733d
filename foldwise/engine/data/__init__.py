"""From a dataset to seeded batches and steps."""
