"""What every layer uses: errors, the console, secrets, whole files and tables."""
