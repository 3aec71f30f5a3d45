import itertools
import json
import re
import shutil
import time
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from mptj_api.metrics import JobCollector, JobSample
from mptj_api.protocol.figures import LayerFigures, Progress, Saved, Skips
from mptj_api.protocol.up import Activity, Report
from mptj_api.status.public import Totals
from tests.cluster.machine import loopback
from tests.cluster.machine.cache import cached, fingerprint
from tests.cluster.machine.commands import run
from tests.cluster.machine.daemon import Daemon, free_ports
from tests.cluster.machine.tools import tool
from tests.cluster.machine.waiting import wait_for
from tests.monitoring import queries
from tests.monitoring.statuses import running

SCHEMA_PACKAGES = ("@grafana/schema@11.6.16", "typescript@5.9.3")
# Each must be refused, or the check of the real dashboards proves nothing.
MISTAKES = {
    "dashboard_key": ('"refresh": "30s"', '"refersh": "30s"'),
    "panel_key": ('"gridPos"', '"gridPosition"'),
    "panel_type": ('"type": "timeseries"', '"type": "timeserie"'),
    "option_value": ('"colorMode": "none"', '"colorMode": "plain"'),
    "field_value": ('"showPoints": "never"', '"showPoints": "no"'),
    "field_type": ('"fillOpacity": 8', '"fillOpacity": "8"'),
    "variable_type": ('"type": "datasource"', '"type": "source"'),
}


def test_dashboards_fit_grafanas_schema_and_mistakes_do_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tool("node").parent), prepend=":")
    packages = cached(
        f"grafana-schema-{fingerprint(SCHEMA_PACKAGES)}",
        lambda folder: run("npm", "install", "--ignore-scripts", "-C", folder, *SCHEMA_PACKAGES),
    )
    (tmp_path / "node_modules").symlink_to(packages / "node_modules")
    shutil.copy(Path(__file__).with_name("grafana_schema.ts"), tmp_path)
    texts = {name: json.dumps(board, indent=1) for name, board in queries.dashboards().items()}
    texts |= {name: texts["job"].replace(*change, 1) for name, change in MISTAKES.items()}
    for name, text in texts.items():
        (tmp_path / f"{name}.ts").write_text(
            f"import type {{ Dashboard }} from './grafana_schema';\nconst _: Dashboard = {text};"
        )

    errors = run(
        tmp_path / "node_modules/.bin/tsc",
        *("--noEmit", "--strict", "--skipLibCheck", "--lib", "es2020", "--module", "preserve"),
        *tmp_path.glob("*.ts"),
        check=False,
    ).stdout
    assert set(re.findall(r"(\w+)\.ts\(\d+,\d+\): error", errors)) == set(MISTAKES), errors


@pytest.mark.parametrize("name", ["fleet", "job"])
def test_panels_fill_the_grid_without_overlap(name):
    places = [panel["gridPos"] for panel in queries.dashboards()[name]["panels"]]
    cells = sorted(
        (y, x)
        for place in places
        for y in range(place["y"], place["y"] + place["h"])
        for x in range(place["x"], place["x"] + place["w"])
    )
    assert cells == list(itertools.product(range(cells[-1][0] + 1), range(24)))


def planted_job(name, scrape, *, gpu):
    """The job of a namespace, which has made a step and ended a round since the last scrape."""
    layers = LayerFigures(
        activations={"layers.1": 40},
        gradients={"layers.0": 0.01},
        underflow={"layers.1": 0.1},
        fp8_errors={"layers.1.mlp.up_proj": 0.03} if gpu else {},
        expert_loads={"layers.1.mlp.gate": 1.5} if gpu else {},
        bf16_layer_count=2 * gpu,
    )
    progress = Progress(
        step=100 + scrape,
        total_steps=1000,
        loss=2.25,
        eval_loss=2.5,
        eval_losses={"web": 2.0, "code": 3.0} if gpu else None,
        grad_norm=0.7,
        learning_rate=3e-4,
        loss_scale=4096,
        grad_underflow_ratio=0.002,
        skips=Skips(overflow=4),
        layers=layers,
        tokens=4096 * (100 + scrape),
        tokens_per_second=50_000 if gpu else 900,
        step_seconds=0.5,
        compute_seconds=0.15,
        mfu=0.41 if gpu else None,
        gpu_memory_peak_bytes=2**36 if gpu else None,
    )
    report = Report(
        round=1,
        activity=Activity.TRAINING,
        progress=progress,
        work_time=int(time.time()),
        snapshot=Saved(step=100, time=time.time()),
    )
    status = running(100).but(totals=Totals(rounds={"Evicted": scrape}))
    reports = {f"{name}-0": report, f"{name}-1": report}
    held, labels = {"h100": 8.0 * scrape} if gpu else {}, {"team": "speech" if gpu else ""}
    return JobSample(name, "job", status, 2, 16 * gpu, reports, time.time(), 0.9, held, labels)


def operator_registry():
    registry, scrapes = CollectorRegistry(), itertools.count()
    Gauge("mptj_operator_leader", "", registry=registry).set(1)
    Gauge("mptj_operator_queue_depth", "", registry=registry)
    Counter("mptj_operator_reconcile_errors_total", "", registry=registry)
    polls = Counter("mptj_operator_report_polls_total", "", ["result"], registry=registry)
    passes = Histogram("mptj_operator_reconcile_duration_seconds", "", registry=registry)

    def sample():
        scrape = next(scrapes)
        polls.labels("ok").inc()
        passes.observe(0.02)
        return [planted_job("gpu", scrape, gpu=True), planted_job("cpu", scrape, gpu=False)]

    registry.register(JobCollector(sample))
    return registry


@pytest.fixture(scope="module", params=[True, False], ids=["honours_labels", "as_on_openshift"])
def prometheus(request, tmp_path_factory):
    """Scrapes the collector as two instances, which is how a change of leader looks at first."""
    folder = tmp_path_factory.mktemp("prometheus")
    server, thread = start_http_server(0, "127.0.0.1", operator_registry())
    targets = [
        {
            "targets": [f"127.0.0.1:{server.server_port}"],
            "labels": {"namespace": "mptj", "pod": pod},
        }
        for pod in ("old", "new")
    ]
    scrape = {"job_name": "mptj", "honor_labels": request.param, "static_configs": targets}
    settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    daemon = Daemon(folder, "prometheus")
    try:
        daemon.start(
            tool("prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
        )
        url = f"http://{address}"
        daemon.wait_until(lambda: loopback.answers(f"{url}/-/ready"))
        wait_for(
            "some scrapes of each instance",
            lambda: queries.values(url, "min(count_over_time(up[1m])) >= 6", *last_minute()),
        )
        yield url
    finally:
        daemon.stop()
        server.shutdown()
        server.server_close()
        thread.join()


def last_minute():
    now = time.time()
    return now - 60, now


def test_every_query_has_data_for_a_gpu_job(prometheus):
    assert queries.panels_without_data(prometheus, "gpu", "job", *last_minute()) == set()


def test_only_the_gpu_panels_are_empty_for_a_cpu_job(prometheus):
    empty = queries.panels_without_data(prometheus, "cpu", "job", *last_minute())
    assert empty == queries.GPU_ONLY_PANELS


@pytest.mark.parametrize("panel", sorted(queries.FP8_ONLY_PANELS | queries.EXPERTS_ONLY_PANELS))
def test_the_panels_of_fp8_and_of_experts_have_data_only_for_such_a_job(prometheus, panel):
    for job, has_data in (("gpu", True), ("cpu", False)):
        (query,) = queries.dashboard_queries(job, "job")[panel]
        assert bool(queries.values(prometheus, query, *last_minute())) == has_data


@pytest.mark.parametrize(("job", "expected"), [("gpu", {2.0, 2.5, 3.0}), ("cpu", {2.5})])
def test_evaluation_shows_each_name_and_the_whole(prometheus, job, expected):
    (query,) = queries.dashboard_queries(job, "job")["Evaluation loss by name"]
    assert set(queries.values(prometheus, query, *last_minute())) == expected


@pytest.mark.parametrize(
    ("panel", "namespace", "expected"),
    [
        ("Tokens per second", "gpu", 50_000),
        ("Loss scale", "gpu", 4096),
        ("Total tokens/s", ".*", 50_900),
        ("GPUs by pool", ".*", 16),
        ("Running", ".*", 2),
        ("Waiting", ".*", 0),
    ],
)
def test_panels_count_each_job_once(prometheus, panel, namespace, expected):
    (query,) = queries.dashboard_queries(namespace, "job")[panel]
    assert set(queries.values(prometheus, query, *last_minute())) == {expected}
