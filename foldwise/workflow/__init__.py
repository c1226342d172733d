"""Jobs across runs. They reach train.py only as a subprocess."""
