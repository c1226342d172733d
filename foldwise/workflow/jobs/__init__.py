"""Starting train.py as subprocesses."""
