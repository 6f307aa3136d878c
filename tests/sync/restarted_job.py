"""A job in which a rank is killed three times, each at another kind of moment. torchrun starts it again."""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from ddp_metrics import KeyedMean, MeanLoss, MetricCollection, Reporter, Total, lockstep
from ddp_metrics.sync import waiting
from tests.support.manual import recipes_of

STEPS = (12, 9)
SAVE_EVERY = 2


def batch_of(rank, step):
    """A mean loss and its count."""
    return float(step * step + 10 * rank), step + 3 * rank


def die(marker):
    marker.touch()
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_torchrun_to_end_us():
    time.sleep(600)


def die_in_the_rank_check(rank, marker, metrics):
    if rank == 0:
        wait_for_torchrun_to_end_us()
    # The warning comes from the middle of the meeting.
    waiting.WARN_AFTER_SECONDS, handler = 0.1, logging.Handler()
    handler.emit = lambda record: die(marker)
    waiting.log.addHandler(handler)
    metrics.compute()


def die_during_a_report(rank, marker, reporter):
    if rank == 1:
        wait_for_torchrun_to_end_us()
    reporter.step()
    die(marker)


def die_during_a_save(rank, marker):
    """After the rank check, with the other rank in the collective."""
    if rank == 1:
        dist.all_gather = dist.all_reduce = lambda *arguments, **options: die(marker)


def main(folder):
    checkpoint, reports = folder / "checkpoint.pt", folder / "reports.jsonl"
    check, report, save = markers = [folder / f"killed in {moment}" for moment in ("check", "report", "save")]
    next_death = next((marker for marker in markers if not marker.exists()), None)
    recipes_of("troubleshooting")["init_gloo_for_restarts"]()
    rank, start = dist.get_rank(), 0
    whole = MetricCollection({"loss": MeanLoss(), "sum": Total(), "by_rank": KeyedMean()})
    interval = MeanLoss(name="loss")
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        whole.load_global_state_dict(saved["whole"])
        start = saved["step"]

    def write(values, step):
        with reports.open("a") as file:
            print(json.dumps([step, values["loss"]]), file=file)

    # With one death each time, it resumes from steps 2, 4 and 6, where both ranks have batches left.
    stream = (batch_of(rank, step) for step in range(start + 1, STEPS[rank] + 1))
    with Reporter(interval, every=SAVE_EVERY, start=start, writer=write) as reporter:
        for step, ((loss, count), is_real) in enumerate(lockstep(stream), start + 1):
            count *= is_real
            whole.update_each({"loss": (loss, count), "sum": (loss, count), "by_rank": ({str(rank): loss}, count)})
            interval.update(loss, count)
            if (step, next_death) == (3, check):
                die_in_the_rank_check(rank, check, whole)
            if (step, next_death) == (6, report):
                die_during_a_report(rank, report, reporter)
            reporter.step()
            if (step, next_death) == (8, save):
                die_during_a_save(rank, save)
            if step % SAVE_EVERY == 0:
                state = {"whole": whole.global_state_dict(), "step": step}
                if rank == 0:
                    torch.save(state, folder / "unfinished.pt")
                    (folder / "unfinished.pt").replace(checkpoint)
    values = {name: value.item() for name, value in whole.compute().items()}
    (folder / f"result {rank}.json").write_text(json.dumps({"start": start, "values": values}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
