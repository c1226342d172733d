"""What a run keeps on disk: its folder, records and log, its identity, and the plan for a repeated command."""
