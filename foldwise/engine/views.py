"""Views of the run's log, kept on rank 0 while the run is open."""

from foldwise.core.options import Config
from foldwise.core.run_folder import RunFolder


class Views:
    def __init__(self, cfg: Config, run: RunFolder, run_id: str) -> None:
        self._cfg, self._run, self._run_id = cfg, run, run_id

    def close(self) -> None:
        """After the log's last line: before the result file is written, or when the run stops or fails."""
