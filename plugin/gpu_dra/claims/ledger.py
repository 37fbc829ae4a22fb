"""The records of this boot's claims, and who holds which GPU.

    claims/<claim UID>.json             prepared: the kubelet may have the answer
    claims/<claim UID>.unfinished.json  being prepared or undone: no container uses it
    claims/<claim UID>.damaged          a record that was set aside
    holds/<GPU UUID>/<claim UID>        a hard link; its name finds a GPU's holder

Nothing is cached, because another plugin process may share the folder. Nothing is synced to disk,
because a power loss also ends all that a record describes. Callers hold the claim's lock, and the
locks of its GPUs to change holds.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from gpu_cdi import atomic, marks
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.record import FORMAT_VERSION, Record
from gpu_dra.errors import PluginError

_DECODER = msgspec.json.Decoder(Record)


class DamagedError(PluginError):
    pass


class _Header(msgspec.Struct):
    version: int


class Ledger:
    """Paths are strings here, because pathlib would cost more than the file system does."""

    def __init__(self, boot_folder: Path) -> None:
        self._claims = f"{boot_folder}/claims"
        self._holds = f"{boot_folder}/holds"

    def is_prepared(self, uid: str) -> bool:
        return os.path.exists(self._prepared(uid))

    def is_unfinished(self, uid: str) -> bool:
        return os.path.exists(self._unfinished(uid))

    def mark(self, uid: str) -> marks.Mark:
        """Of its record, if it is prepared."""
        return marks.of(self._prepared(uid))

    def read(self, uid: str) -> Record | None:
        for file in (self._prepared(uid), self._unfinished(uid)):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return _decode(file, uid)
        return None

    def read_or_blank(self, uid: str) -> Record:
        """One that cannot be read tells only the UID."""
        with contextlib.suppress(PluginError, OSError):
            if record := self.read(uid):
                return record
        return Record(FORMAT_VERSION, ClaimRef(uid), (), (), ())

    def claim(self, uid: str) -> ClaimRef:
        """With its name, if the record tells it."""
        return self.read_or_blank(uid).claim

    def holders(self, gpu_uuid: str) -> list[str]:
        return atomic.names(f"{self._holds}/{gpu_uuid}")

    def is_held(self, gpu_uuid: str) -> bool:
        return bool(self.holders(gpu_uuid))

    def gpus_held_by(self, uid: str) -> set[str]:
        return {gpu for gpu in atomic.names(self._holds) if os.path.exists(self._hold(gpu, uid))}

    def uids(self) -> set[str]:
        """Of every claim that has any file here."""
        holds = (atomic.names(f"{self._holds}/{gpu}") for gpu in atomic.names(self._holds))
        return {name.partition(".")[0] for name in atomic.names(self._claims)}.union(*holds)

    def prepared_uids(self) -> set[str]:
        return self._uids_with("json")

    def unfinished_uids(self) -> set[str]:
        return self._uids_with("unfinished.json")

    def write(self, record: Record, *, prepared: bool) -> None:
        uid = record.claim.uid
        file = self._prepared(uid) if prepared else self._unfinished(uid)
        atomic.write(file, msgspec.json.encode(record))
        self._link_holds(record, file)

    def lacks_holds(self, record: Record) -> bool:
        return not all(os.path.exists(self._hold(gpu, record.claim.uid)) for gpu in record.held)

    def restore_holds(self, record: Record) -> None:
        self._link_holds(record, self._prepared(record.claim.uid))

    def set_aside(self, uid: str) -> None:
        """As a copy, so that the claim counts as prepared until its record is replaced."""
        file = self._prepared(uid) if self.is_prepared(uid) else self._unfinished(uid)
        atomic.write(self._damaged(uid), atomic.read(file))

    def mark_prepared(self, uid: str) -> None:
        os.replace(self._unfinished(uid), self._prepared(uid))

    def mark_unfinished(self, uid: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.replace(self._prepared(uid), self._unfinished(uid))

    def remove(self, uid: str, gpu_uuids: set[str]) -> None:
        for gpu_uuid in gpu_uuids:
            atomic.remove(self._hold(gpu_uuid, uid))
        for file in (self._damaged(uid), self._prepared(uid), self._unfinished(uid)):
            atomic.remove(file)

    def _uids_with(self, suffix: str) -> set[str]:
        parts = (name.partition(".") for name in atomic.names(self._claims))
        return {uid for uid, _, rest in parts if rest == suffix}

    def _link_holds(self, record: Record, file: str) -> None:
        for gpu_uuid in record.held:
            if not os.path.isdir(f"{self._holds}/{gpu_uuid}"):
                os.makedirs(f"{self._holds}/{gpu_uuid}", exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.link(file, self._hold(gpu_uuid, record.claim.uid))

    def _prepared(self, uid: str) -> str:
        return f"{self._claims}/{uid}.json"

    def _unfinished(self, uid: str) -> str:
        return f"{self._claims}/{uid}.unfinished.json"

    def _damaged(self, uid: str) -> str:
        return f"{self._claims}/{uid}.damaged"

    def _hold(self, gpu_uuid: str, uid: str) -> str:
        return f"{self._holds}/{gpu_uuid}/{uid}"


def _decode(file: str, uid: str) -> Record:
    content = atomic.read(file)
    try:
        if (version := msgspec.json.decode(content, type=_Header).version) > FORMAT_VERSION:
            raise PluginError(
                f"{file} has format {version}, which only a newer gpu-dra can undo; upgrade again"
            )
        record = _DECODER.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{file} is damaged: {error}") from error
    if record.claim.uid != uid:
        raise DamagedError(f"{file} is damaged: it is about claim {record.claim.uid}")
    return record
