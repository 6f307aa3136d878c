"""DeepSpeed and tensor parallelism, as far as they run on the CPU."""

import pytest
import torch
import torch.distributed as dist
import transformers

from ddp_metrics.huggingface import track
from tests.huggingface.setups import IS_VERSION_4, check_run, llama, text, trainer_for, warns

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
def test_deepspeed(run_on, stage):
    pytest.importorskip("deepspeed")
    run_on(2, check_deepspeed, stage)


def check_tensor_parallelism(folder):
    if dist.get_rank() == 0:
        llama().save_pretrained(folder / "model")
    dist.barrier()
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "model", tp_plan="auto")
    trainer = trainer_for(model, folder, text(16), text(5, 1), per_device_train_batch_size=4, max_grad_norm=0)
    assert trainer.get_tp_size() == 2
    track(trainer)
    check_run(trainer, text(16), text(5, 1), right=llama())


@pytest.mark.skipif(IS_VERSION_4, reason="its Trainer cannot shard a model on the CPU")
def test_tensor_parallelism(run_on):
    run_on(2, check_tensor_parallelism)


def test_under_fsdp_it_says_once_that_it_is_untested(tmp_path):
    trainer = trainer_for(llama(), tmp_path)
    # Accelerate starts FSDP only on an accelerator.
    trainer.is_fsdp_enabled = True
    with warns("untested under FSDP"):
        assert track(trainer) is track(trainer)
