"""The ways to a metric's value and to its saved state, for tests that must hold on all of them."""

import io

import pytest
import torch

from ddp_metrics import MetricCollection, Reporter
from tests.support.specimens import SPECIMENS

every_metric = pytest.mark.parametrize("kind", SPECIMENS)


def fed(kind, seeds, **options):
    return SPECIMENS[kind].feed(SPECIMENS[kind].build(**options), seeds)


def right(kind, history):
    return pytest.approx(SPECIMENS[kind].expected(history), rel=1e-12)


def only_member(results):
    """The value of the member "m", whether or not a collection or a report has spread it over several keys."""
    if "m" in results:
        return results["m"]
    parts = {key.removeprefix("m/"): each for key, each in results.items()}
    return list(parts.values()) if "0" in parts else parts


def global_values(metric):
    """The value over all ranks by each route. Every rank must call it. The last route, a report, may reset `metric`."""
    values = {"async": metric.compute_async().result(), "last_computed after async": metric.last_computed}
    values |= {"compute": metric.compute(), "last_computed": metric.last_computed}
    with metric.sync_context():
        values["synced"] = metric.compute()
    metrics, reports = MetricCollection({"m": metric}), []
    values["collection"] = only_member(metrics.compute())
    values["collection async"] = only_member(metrics.compute_async().result())
    values["collection last_computed"] = only_member(metrics.last_computed)
    with Reporter(metrics, every=1, on_report=reports.append) as reporter:
        reporter.step()
    return values | {"report": only_member(reports[0].values)}


def local_values(metric):
    return {"local": metric.compute_local(), "collection": only_member(MetricCollection({"m": metric}).compute_local())}


def assert_all(values, expected):
    assert values
    assert values == dict.fromkeys(values, expected)


def saved(metric):
    """The bytes of a checkpoint, which can pass between processes."""
    file = io.BytesIO()
    torch.save(metric.global_state_dict(), file)
    return file.getvalue()


def loaded(metric, checkpoint, **options):
    metric.load_global_state_dict(torch.load(io.BytesIO(checkpoint), weights_only=True), **options)
    return metric
