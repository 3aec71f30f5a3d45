"""The operator's log: a line of JSON for each record."""

import json
import logging
from datetime import UTC, datetime

from mptj_api import uris


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": uris.redact(record.getMessage()),
        }
        line |= {key: str(vars(record)[key]) for key in ("job", "reason") if key in vars(record)}
        if record.exc_info:
            line["exception"] = uris.redact(self.formatException(record.exc_info))
        return json.dumps(line)


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    # Libraries stay at WARNING: below it, kopf logs each watch event, and may log whole objects.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("mptj_operator").setLevel(level.upper())
