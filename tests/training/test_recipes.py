"""The manual's recipes for several ranks, taken from its pages and run on real ranks."""

import warnings
from copy import deepcopy
from math import log

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import BinaryAccuracy

from ddp_metrics import MetricCollection, Reporter, lockstep
from tests.lightning.test_exact_against_stock import recording_trainer, scripted
from tests.support import regression
from tests.support.manual import recipes_of
from tests.support.trainers import own_batches
from tests.support.watch import log_lines


def train_unevenly(rank, recipe):
    network = DistributedDataParallel(regression.model())
    optimizer = torch.optim.SGD(network.parameters(), regression.RATE)
    recipes_of("gradients")[recipe](network, optimizer, iter(regression.batches(rank)[: (7, 3)[rank]]))
    return regression.weights(network)


@pytest.mark.parametrize(("recipe", "steps"), [("train", 1), ("train_with_accumulation", 2)])
def test_uneven_ranks(ranks, recipe, steps):
    expected = pytest.approx(regression.one_process(steps, lengths=(7, 3)), abs=1e-14)
    assert ranks(2, train_unevenly, recipe) == [expected] * 2


def evaluate_with_batch_norm(rank):
    network = DistributedDataParallel(nn.BatchNorm1d(1).double())
    network(torch.tensor([[0.0], [2.0]]).double() + 50 * rank).sum().backward()
    inputs, own = torch.arange(5.0).double()[:, None], deepcopy(network.module).eval()
    with Reporter(every=1) as reporter:
        error = recipes_of("evaluating")["evaluate"](network.module, TensorDataset(inputs, -inputs), reporter)
    return error, ((own(inputs) + inputs) ** 2).mean()


def test_evaluation_scores_the_model_of_rank_0(ranks):
    (first, of_rank_0), (second, of_rank_1) = ranks(2, evaluate_with_batch_norm)
    assert first == second == pytest.approx(of_rank_0, rel=1e-14)
    assert of_rank_1 != pytest.approx(of_rank_0, rel=0.1)


def masked_accuracy(rank):
    samples = TensorDataset(torch.tensor([1, 0, 0]), torch.ones(3))
    loader = DataLoader(samples, sampler=DistributedSampler(samples, shuffle=False))
    return recipes_of("evaluating")["accuracy_with_padding"](nn.Identity(), loader)


def test_a_stock_metric_leaves_out_a_batch_that_is_only_a_repeat(ranks):
    assert ranks(2, masked_accuracy) == [{"accuracy": pytest.approx(1 / 3)}] * 2


def pipeline(rank, shape, group):
    recipes, mesh = recipes_of("reference"), init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))
    replica = mesh.get_local_rank("dp")
    # Every stage passes zeros on, so the loss is the square of the targets.
    module, (loss, tokens) = nn.Linear(1, 1, bias=False), [(1.0, 100), (3.0, 300)][replica]
    batch = torch.zeros(tokens, 1), torch.full((tokens, 1), loss**0.5)
    groups = {"default": None, "dp": mesh.get_group("dp"), "all three": recipes["stages_and_replicas"](mesh)}
    with log_lines() as lines, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        recipes["train_stage"](module, optimizer, [batch] * 2, mesh, torch.device("cpu"), groups[group])
    return lines + [str(each.message) for each in caught]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "group", "shown"),
    [
        ((2, 2, 1), "default", "loss 2.5"),
        ((2, 2, 1), "dp", "`process_group` must span"),
        ((3, 1, 1), "default", "loss 1"),
        ((2, 2, 2), "all three", "loss 2.5"),
    ],
)
def test_pipeline_stages(ranks, shape, group, shown):
    lines = ranks(shape[0] * shape[1] * shape[2], pipeline, shape, group, deadline=240)[0]
    assert shown in "\n".join(lines)


def tensor_parallel(rank):
    recipes, mesh = recipes_of("reference"), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    loss, tokens = [(1.0, 100), (3.0, 300)][mesh.get_local_rank("dp")]
    metrics = recipes["tensor_parallel_metrics"](mesh)
    metrics.update_each({"loss": (loss, tokens), "tokens": tokens, "memory": [10, 80][mesh.get_local_rank("tp")]})
    return metrics.compute(), dist.get_process_group_ranks(recipes["stages_and_replicas"](mesh))


def test_tensor_parallel_ranks_count_once(ranks):
    assert (
        ranks(4, tensor_parallel)
        == [({"loss": 2.5, "tokens": 400, "memory": 80}, group) for group in ([0, 2], [1, 3])] * 2
    )


def accuracy_at_each_step(rank):
    right, wrong = (torch.ones(1), torch.ones(1)), (torch.zeros(1), torch.ones(1))
    metrics, found = MetricCollection({"accuracy": BinaryAccuracy()}), []
    for batch, is_real in lockstep([[right, right, right], [wrong]][rank]):
        if is_real:
            metrics.update(*batch)
        found.append(metrics.compute()["accuracy"])
    return found


def test_a_stock_metric_that_is_computed_at_each_step_of_lockstep(ranks):
    assert ranks(2, accuracy_at_each_step) == [pytest.approx([1 / 2, 2 / 3, 3 / 4])] * 2


def skip_a_bad_batch(rank, is_under_lightning):
    recipes, gradients = recipes_of("gradients"), [1.0, float("nan") if rank else 1.0, 2.0 + 2 * rank]
    if is_under_lightning:
        module = scripted(training_step=lambda self, batch: self.weight * batch)
        recording_trainer(callbacks=[recipes["SkipBadSteps"]()]).fit(module, own_batches(gradients))
        return module.weight
    network = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD([nn.init.zeros_(network.module.weight)], 0.1)
    for gradient in gradients:
        network(torch.tensor([gradient])).backward()
        recipes["step_unless_bad"](network, optimizer)
    return network.module.weight.item()


@pytest.mark.parametrize("is_under_lightning", [False, True])
def test_all_ranks_skip_a_step_that_is_bad_on_one(ranks, is_under_lightning):
    assert ranks(2, skip_a_bad_batch, is_under_lightning) == [pytest.approx(-0.1 * (1 + 3))] * 2


def roll_back(rank):
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.zero_()

    def train_step(loss):
        model.weight += 1
        return loss

    recipe = recipes_of("raw-loops")["train_with_rollback"]
    with log_lines() as lines:
        recipe(model, train_step, [1.0, 1.0, 1.0, 1.0 + 98 * rank, 70.0, 70.0, 2.0, 3.0], every=2)
    return model.weight.item(), [" ".join(line.split(" | ")[:2]) for line in lines]


def test_rolling_back_after_a_spike(ranks):
    # The spike of step 4 is acted on two steps later, when the snapshot of step 4 holds it. So it goes back to step 2.
    lines = ["step 2 loss 1", "step 4 loss 25.5", "step 6 loss 70", "step 4 loss 2.5"]
    assert ranks(2, roll_back) == [(4, lines), (4, [])]


def score_with_a_split_head(rank):
    head = nn.Linear(4, 4, bias=False)
    nn.init.eye_(head.weight)
    # The first replica has one right token, and the second has two wrong ones.
    hidden = torch.tensor([1 / 2, 1 / 4, 1 / 8, 1 / 8]).log().expand(1, 3, 4)
    labels = torch.tensor([[[0, 0, -100]], [[0, 1, 3]]][rank // 2])
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return recipes_of("language-models")["score_with_a_split_head"](head, [(hidden, labels)], mesh)


def test_a_vocabulary_that_is_split_over_ranks(ranks):
    expected = pytest.approx({"TokenLoss": (1 + 2 + 3) * log(2) / 3, "TokenAccuracy": 1 / 3})
    assert ranks(4, score_with_a_split_head) == [expected] * 4
