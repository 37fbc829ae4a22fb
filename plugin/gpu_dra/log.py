"""One line per event, as text or JSON. Values are quoted, so no input can start a new line."""

import datetime
import json
import logging
import re
from collections.abc import Mapping

_logger = logging.getLogger("gpu_dra")
_BARE = re.compile(r"[\w./:,@-]+", re.ASCII)


def debug(event: str, /, **fields: object) -> None:
    _logger.debug(event, extra={"fields": fields})


def info(event: str, /, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warning(event: str, /, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


def error(event: str, trace: BaseException | None = None, /, **fields: object) -> None:
    _logger.error(event, exc_info=trace, extra={"fields": fields})


def configure(*, as_json: bool, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    # On the root logger, so that the warnings of libraries take the same form.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _logger.setLevel(logging.DEBUG if verbose else logging.INFO)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time = moment.isoformat(timespec="milliseconds")
        fields: Mapping[str, object] = getattr(record, "fields", {})
        if record.exc_info:
            fields = {**fields, "traceback": self.formatException(record.exc_info)}
        if self._as_json:
            head = {"ts": time, "level": record.levelname.lower(), "msg": record.getMessage()}
            return json.dumps({**head, **fields}, default=str)
        pairs = (f"{key}={_quoted(str(value))}" for key, value in fields.items())
        return " ".join((time, record.levelname, json.dumps(record.getMessage()), *pairs))


def _quoted(value: str) -> str:
    return value if _BARE.fullmatch(value) else json.dumps(value)
