"""What the command line asks of every benchmark."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Settings:
    data: Path  # the folder of models and cases
    cache: Path  # for the peers' copies of the models
    pages: Path | None  # the checkout whose docs get the figures, if any
    only: tuple[str, ...]
    threads: tuple[int, ...]
    peers: bool
    effort: float  # multiplies the time spent on each measurement

    def wants(self, name: object) -> bool:
        return not self.only or any(text in str(name) for text in self.only)

    def folders(self, pattern: str) -> list[Path]:
        """Return the wanted folders that hold a model and its inputs."""
        found = [path.parent for path in sorted(self.data.glob(f"{pattern}/inputs.npz"))]
        if not found:
            raise CannotRun(f"there is no {self.data / pattern}/inputs.npz; see --data")
        return [folder for folder in found if self.wants(folder.name)]


class CannotRun(Exception):
    """A benchmark lacks something that it needs. The others still run."""
