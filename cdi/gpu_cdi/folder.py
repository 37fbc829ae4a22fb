"""The folder that container runtimes read specs from."""

import dataclasses
from pathlib import Path

from gpu_cdi import names


@dataclasses.dataclass(frozen=True)
class SpecFolder:
    path: Path

    def file(self, kind: str, label: str) -> Path:
        """The file of one spec among several of a kind, named as CDI's own library names it."""
        names.check_kind(kind)
        names.check_device(label)
        return self.path / f"{kind.replace('/', '-')}_{label}.yaml"
