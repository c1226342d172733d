"""What checkpoints and resume states hold, and how they are written and read."""
