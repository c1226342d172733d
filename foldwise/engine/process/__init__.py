"""This process: its device, seeds and memory, its signals and its exit."""
