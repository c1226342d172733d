"""The mechanics inside one run."""
