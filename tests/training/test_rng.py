import random
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ddp_metrics import MetricCollection, Reporter, isolated_rng
from tests.support.specimens import SPECIMENS, WatchedInputs


def seed_all():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return torch.Generator().manual_seed(1), random.Random(1), np.random.default_rng(1), np.random.RandomState(1)


def draw(own, device="cpu"):
    from_torch = torch.rand(1, device=device).item(), torch.rand(1, generator=own[0]).item()
    return *from_torch, random.gauss(0, 1), np.random.randn(), own[1].random(), own[2].random(), own[3].randn()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("raises", [False, True])
def test_every_generator_is_restored(device, raises):
    expected = draw(seed_all(), device)
    own = seed_all()
    with suppress(KeyError), isolated_rng(*own):
        draw(own, device)
        if raises:
            raise KeyError
    assert draw(own, device) == expected


def test_what_is_no_generator_is_refused():
    with pytest.raises(TypeError, match="got int 42"), isolated_rng(42):
        pass


def wav2vec2_losses(rank, validation_batch, isolate):
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    seed_all()
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    config = Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embeddings=4, mask_time_length=2, layerdrop=0.3)
    network = DistributedDataParallel(Wav2Vec2Model(config), find_unused_parameters=True)
    optimizer, audio, losses = torch.optim.SGD(network.parameters(), 0.1), torch.randn(8, 80), []
    for _ in range(2):
        for batch in DataLoader(audio, 2, sampler=DistributedSampler(audio)):
            loss = (network.train()(batch).last_hidden_state[..., 0] - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if validation_batch:
            with isolated_rng() if isolate else nullcontext(), torch.no_grad():
                for batch in DataLoader(audio, validation_batch):
                    network.module.eval()(batch)
    return losses


def test_validation_leaves_wav2vec2_training_alone(ranks):
    without = ranks(2, wav2vec2_losses, None, False)
    assert ranks(2, wav2vec2_losses, 2, False) != without
    assert ranks(2, wav2vec2_losses, 2, True) == ranks(2, wav2vec2_losses, 8, True) == without


def use_every_metric(rank):
    expected, own = draw(seed_all()), seed_all()
    inputs = {kind: WatchedInputs(kind, as_parameters=rank == 0) for kind in SPECIMENS}
    metrics = MetricCollection({kind: specimen.build() for kind, specimen in SPECIMENS.items()})
    with Reporter(metrics, every=1) as reporter:
        for kind, given in inputs.items():
            metrics[kind](*given.args, **given.kwargs)
        results = metrics.compute()
        metrics.load_global_state_dict(metrics.global_state_dict())
        reporter.step()
    assert not any(each.requires_grad for each in results.values())
    assert not list(metrics.parameters())
    return draw(own) == expected, [kind for kind, given in inputs.items() if given.touched()]


def test_metrics_touch_no_generator_gradient_or_weight(ranks):
    assert ranks(2, use_every_metric) == [(True, [])] * 2
