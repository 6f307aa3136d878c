"""DeepSpeed and FSDP, as far as they run on the CPU."""

import pytest
import torch

from ddp_metrics.huggingface import track
from tests.huggingface.conftest import _on_a_rank
from tests.huggingface.setups import check_run, llama, text, trainer_for, warns

pytestmark = pytest.mark.frameworks


def check_deepspeed(folder, stage):
    batches = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config = {**batches, "zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    trainer = trainer_for(llama(), folder, text(16), text(5, 1), deepspeed=config, use_cpu=False)
    track(trainer)
    check_run(trainer, text(16), text(5, 1), right=llama())
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks' group is gloo's")
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(ranks, tmp_path, stage):
    pytest.importorskip("deepspeed")
    # Without an accelerator, Accelerate runs DeepSpeed on one process only.
    ranks(1, _on_a_rank, check_deepspeed, tmp_path, stage, deadline=240)
    # DeepSpeed keeps its process group, and patches torch.
    ranks.close()


def test_under_fsdp_it_says_once_that_it_is_untested(tmp_path):
    trainer = trainer_for(llama(), tmp_path)
    # Accelerate starts FSDP only on an accelerator.
    trainer.is_fsdp_enabled = True
    with warns("untested under FSDP"):
        assert track(trainer) is track(trainer)
