"""Runs the manual's recipes on two ranks, with the real trackers and no network, and reads every point back."""

import json
import os
import re
import struct
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from ddp_metrics import Reporter
from tests.support.programs import ROOT
from tests.support.watch import read_scalars

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    # Its system monitor would look for a cloud machine's metadata.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
FOLDERS = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")


def in_tensorboard(folder):
    return read_scalars(folder / "runs")


def wandb_records(path):
    """Its log is LevelDB's: after 7 bytes, pieces with a header of 7 bytes, none of which crosses a block."""
    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def in_wandb(folder):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    series = {}
    for record in map(Record.FromString, wandb_records(path)):
        row = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in record.history.item}
        for name in row.keys() & {"loss", "learning_rate"}:
            series.setdefault(name, []).append((row["step"], row[name]))
    return series


def in_mlflow(folder):
    import mlflow

    run, client = mlflow.last_active_run(), mlflow.MlflowClient()
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted((each.step, each.value) for each in points) for name, points in history.items()}


READERS = {"TensorBoard": in_tensorboard, "Weights & Biases": in_wandb, "MLflow": in_mlflow}


def follow_the_recipe(rank, tracker, folder):
    """At step s, the two ranks together have the mean s. Rank 1 is late, so each report comes after later points."""
    os.environ.update(OFFLINE, MLFLOW_TRACKING_URI=f"sqlite:///{folder}/runs.db", **dict.fromkeys(FOLDERS, str(folder)))
    store = dist.distributed_c10d._get_default_store()

    def train(step, reporter):
        store.set(f"rank {rank} is at {step}", "")
        if rank == 1:
            store.wait([f"rank 0 is at {min(step + 2, 17)}"])
        reporter.log("loss", *[(step - 3.0, 1), (step + 1.0, 3)][rank])
        reporter.log("idle", 1.0, weight=0)
        return step / 64

    page = (ROOT / "docs" / "raw-loops.md").read_text(encoding="utf-8")
    recipe = re.search(rf"^### {tracker}\n.*?^```py\n(.*?)^```", page, re.M | re.S)[1]
    names = {"Reporter": Reporter, "train": train, "batches": range(1, 18), "is_main": rank == 0}
    before = Path.cwd()
    os.chdir(folder)
    try:
        exec(recipe, names)
        return READERS[tracker](folder) if rank == 0 else None
    finally:
        with suppress(KeyError, AttributeError):
            names["writer"].close()
        os.chdir(before)


@pytest.mark.frameworks
@pytest.mark.parametrize("tracker", READERS)
def test_every_report_is_stored_beside_the_users_own_points(ranks, tmp_path, tracker):
    assert ranks(2, follow_the_recipe, tracker, tmp_path, deadline=300)[0] == {
        "loss": [(5, 3), (10, 8), (15, 13), (17, 16.5)],
        "learning_rate": [(step, step / 64) for step in range(1, 18)],
    }
