"""The operator's own metrics and logs."""

import json
import logging
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mptj_api import uris
from mptj_api.metrics import OPERATOR_METRICS

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _defined(name: str) -> tuple[str, str, tuple[str, ...]]:
    return name, OPERATOR_METRICS[name].help, OPERATOR_METRICS[name].labels


LEADER = Gauge(*_defined("mptj_operator_leader"), registry=REGISTRY)
RECONCILE_SECONDS = Histogram(
    *_defined("mptj_operator_reconcile_duration_seconds"),
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
    registry=REGISTRY,
)
RECONCILE_ERRORS = Counter(*_defined("mptj_operator_reconcile_errors_total"), registry=REGISTRY)
QUEUE_DEPTH = Gauge(*_defined("mptj_operator_queue_depth"), registry=REGISTRY)
REPORT_POLLS = Counter(*_defined("mptj_operator_report_polls_total"), registry=REGISTRY)
for _result in ("ok", "unreachable", "invalid"):
    REPORT_POLLS.labels(_result)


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
