"""Trackers follow the run's log, each in a process of its own. The log is their queue."""
