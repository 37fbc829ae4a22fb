"""The records of this boot's claims, and who holds which GPU.

    <boot id>/claims/<claim UID>.json             prepared: the kubelet may have the answer
    <boot id>/claims/<claim UID>.unfinished.json  being prepared or undone: no container uses it
    <boot id>/holds/<GPU UUID>/<claim UID>        a hard link; its name finds a GPU's holder

Nothing is cached, because another plugin process may share the folder. Nothing is synced to disk,
because a power loss also ends all that a record describes. Callers hold the claim's lock, and the
locks of its GPUs to change holds.
"""

import contextlib
import os
import shutil
from pathlib import Path

import msgspec

from gpu_cdi import atomic
from gpu_dra import log
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.record import FORMAT_VERSION, Record
from gpu_dra.errors import PluginError

_DECODER = msgspec.json.Decoder(Record)


class _Header(msgspec.Struct):
    version: int


class Ledger:
    """Paths are strings here, because pathlib would cost more than the file system does."""

    def __init__(self, folder: Path, boot_id: str) -> None:
        self._folder = folder
        self._boot_id = boot_id
        self._claims = f"{folder}/{boot_id}/claims"
        self._holds = f"{folder}/{boot_id}/holds"

    def is_prepared(self, uid: str) -> bool:
        return os.path.exists(self._prepared(uid))

    def read(self, uid: str) -> Record | None:
        """None also for a damaged record. Its holds still keep its GPUs from other claims."""
        for file in (self._prepared(uid), self._unfinished(uid)):
            with contextlib.suppress(FileNotFoundError):
                return _decode(file)
        return None

    def holders(self, gpu_uuid: str) -> list[ClaimRef]:
        uids = _names(f"{self._holds}/{gpu_uuid}")
        return [record.claim if (record := self.read(uid)) else ClaimRef(uid) for uid in uids]

    def gpus_held_by(self, uid: str) -> set[str]:
        return {gpu for gpu in _names(self._holds) if os.path.exists(self._hold(gpu, uid))}

    def write(self, record: Record, *, prepared: bool) -> None:
        uid = record.claim.uid
        file = self._prepared(uid) if prepared else self._unfinished(uid)
        atomic.write(file, msgspec.json.encode(record))
        for gpu_uuid in record.held:
            if not os.path.isdir(f"{self._holds}/{gpu_uuid}"):
                os.makedirs(f"{self._holds}/{gpu_uuid}")
            with contextlib.suppress(FileExistsError):
                os.link(file, self._hold(gpu_uuid, uid))

    def mark_prepared(self, uid: str) -> None:
        os.replace(self._unfinished(uid), self._prepared(uid))

    def mark_unfinished(self, uid: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.replace(self._prepared(uid), self._unfinished(uid))

    def remove(self, uid: str, gpu_uuids: set[str]) -> None:
        for gpu_uuid in gpu_uuids:
            atomic.remove(self._hold(gpu_uuid, uid))
        atomic.remove(self._prepared(uid))
        atomic.remove(self._unfinished(uid))

    def leftovers(self) -> set[str]:
        """The UIDs of claims that are unfinished, or that an earlier boot prepared."""
        names = [name for name in _names(self._claims) if ".unfinished." in name]
        for boot in self._earlier_boots():
            names += _names(f"{boot}/claims")
        return {name.partition(".")[0] for name in names}

    def forget_earlier_boots(self) -> None:
        for boot in self._earlier_boots():
            # Another plugin process may be at it too, and the next sweep tries again.
            shutil.rmtree(boot, ignore_errors=True)

    def _earlier_boots(self) -> list[Path]:
        return [self._folder / name for name in _names(self._folder) if name != self._boot_id]

    def _prepared(self, uid: str) -> str:
        return f"{self._claims}/{uid}.json"

    def _unfinished(self, uid: str) -> str:
        return f"{self._claims}/{uid}.unfinished.json"

    def _hold(self, gpu_uuid: str, uid: str) -> str:
        return f"{self._holds}/{gpu_uuid}/{uid}"


def _names(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _decode(file: str) -> Record | None:
    content = atomic.read(file)
    try:
        if (version := msgspec.json.decode(content, type=_Header).version) > FORMAT_VERSION:
            raise PluginError(
                f"{file} has format {version}, which only a newer gpu-dra can undo; upgrade again"
            )
        return _DECODER.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        log.error("a claim's record is damaged", file=file, error=error)
        return None
