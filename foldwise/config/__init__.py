"""Options, flags, and the loading of a config with its plug-ins."""
