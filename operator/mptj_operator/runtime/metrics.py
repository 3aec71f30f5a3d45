"""The operator's own metrics. All metrics are defined in `mptj_api.metrics`."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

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
