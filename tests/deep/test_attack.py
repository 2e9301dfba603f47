import copy
import math

import numpy as np
import pytest
import torch
from deep_helpers import Function, blobs, mlp, same_weights
from torch import nn

from bdrlib.deep import DGCNN, PGD, PointNet, WideResNet, evaluate

NORMS = [2, math.inf]


def two_logits(scale):
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = scale * torch.tensor([[1.0, 0], [-1, 0]])
    return model


@pytest.mark.parametrize("network", [PointNet, DGCNN])
def test_clouds_attacked_a_few_at_a_time_move_as_they_do_together(network, monkeypatch):
    model, x, y = network(3, width=4).double(), torch.randn(5, 24, 3).double(), torch.arange(5) % 3
    together, sizes = PGD(0.1, steps=2).perturb(model, x, y), []
    monkeypatch.setattr("bdrlib.deep.attack._LARGEST_LAYER", 3 * 24 * model.widest)
    model.register_forward_hook(lambda _, inputs, scores: sizes.append(len(scores)))
    torch.testing.assert_close(PGD(0.1, steps=2).perturb(model, x, y), together)
    assert sizes[-4:] == [3, 3, 2, 2]


def test_without_bounds_inputs_keep_their_range():
    x, y = torch.tensor([[-3.0, 5.0]]), torch.tensor([0])
    moved = PGD(0.1, norm=math.inf).perturb(nn.Identity(), x, y)
    assert 0.0999 < (moved.double() - x).abs().min() <= (moved.double() - x).abs().max() <= 0.1
    assert torch.equal(PGD(0, norm=math.inf).perturb(nn.Identity(), x, y), x)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("seed", range(8))
def test_stays_in_the_ball_and_the_bounds_at_any_scale(norm, seed):
    rng = np.random.default_rng(seed)
    unit = 10.0 ** rng.integers(-6, 7)
    radius = unit * 10 ** rng.uniform(-7, 0.5)
    x = (torch.tensor(rng.integers(0, 5, (30, 4)) / 4) * unit).float()
    bounds = (0, float(x.max())) if seed % 2 else None
    moved = PGD(radius, radius, 4, norm, bounds).perturb(mlp(seed), x, rng.integers(0, 3, 30))
    assert (moved.double() - x).norm(norm, dim=1).max() <= radius * (1 + 1e-6)
    assert bounds is None or (moved.min() >= 0 and moved.max() <= bounds[1])


def test_leaves_the_model_and_the_inputs_as_found():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3).eval().requires_grad_(False))
    x, y = blobs()
    model[0][0].weight.grad = torch.ones(8, 4)
    before = copy.deepcopy(model)
    PGD(0.5).perturb(model, x, y)
    same_weights(model, before)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [True] * 6 + [False] * 2
    first, *rest = (p.grad for p in model.parameters())
    assert torch.equal(first, torch.ones(8, 4)) and rest == [None] * 7
    assert torch.equal(x, blobs()[0]) and not x.requires_grad


@pytest.mark.parametrize("model", [two_logits(0), Function(lambda x: torch.ones(len(x), 2))])
def test_a_constant_model_moves_nothing(model):
    x = torch.tensor([[0.5, 0.5]])
    assert torch.equal(PGD(0.3).perturb(model, x, [0]), x)


@pytest.mark.parametrize("norm", NORMS)
def test_a_bad_gradient_in_one_input_spares_the_others(norm):
    x = torch.tensor([[0.0, 1.0]])
    moved = PGD(0.1, norm=norm).perturb(Function(lambda x: x.abs().sqrt()), x, [1])
    torch.testing.assert_close(moved, torch.tensor([[0.0, 0.9]]))


@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("confidence", [1e-3, 1, 30, 1e4])
@pytest.mark.parametrize(
    "loss", [None, nn.CrossEntropyLoss(reduction="none"), nn.MultiMarginLoss(reduction="none")]
)
def test_keeps_its_strength(precision, confidence, loss):
    x = torch.tensor([[0.5, 0.5]])
    with torch.autocast("cpu", precision, enabled=precision is not None):
        moved = PGD(0.4).perturb(two_logits(confidence), x, [0], loss)
    torch.testing.assert_close(moved - x, torch.tensor([[-0.4, 0]]))


def test_recovers_from_a_gradient_that_overflows_half_precision():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[3e4, -4e4], [0, 0]])
    x = torch.zeros(1, 2)
    with torch.autocast("cpu", torch.float16):
        moved = PGD(1e-5, steps=20, step=5e-6).perturb(model, x, [0])
    torch.testing.assert_close(moved * 1e5, torch.tensor([[-0.6, 0.8]]), atol=0.01, rtol=0)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_mixed_precision_raises_a_networks_loss_as_far(precision):
    torch.manual_seed(0)
    model, x, y = WideResNet(3, 1, 10).eval(), torch.rand(4, 3, 6, 6), torch.arange(4) % 3
    attack = PGD(0.03, steps=3)
    with torch.autocast("cpu", precision):
        mixed = attack.perturb(model, x, y)
    clean, full, half = (
        evaluate(model, z, y)["loss"] for z in (x, attack.perturb(model, x, y), mixed)
    )
    assert half - clean > 0.9 * (full - clean) > 0


@pytest.mark.parametrize(("norm", "dual"), [(2, 2), (math.inf, 1)])
def test_attains_the_worst_case_of_a_linear_regression(norm, dual):
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 1), torch.randn(20, 4), torch.randn(20, 1)
    model.bias.data += 1000
    y += 1000
    moved = PGD(0.2, norm=norm).perturb(model, x, y, nn.MSELoss(reduction="none"))
    expected = (model(x) - y).abs() + 0.2 * model.weight.norm(dual)
    torch.testing.assert_close((model(moved) - y).abs(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_off(context):
    model, (x, y) = mlp(), blobs()
    expected = PGD(0.3).perturb(model, x, y)
    with context():
        assert torch.equal(PGD(0.3).perturb(model, x.clone(), y.clone()), expected)


@pytest.mark.parametrize(
    "bad",
    [
        {"radius": -1},
        {"radius": math.nan},
        {"step": 0},
        {"steps": 0},
        {"norm": 1},
        {"bounds": (1, 0)},
    ],
)
def test_refuses_bad_parameters(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PGD(**{"radius": 0.1} | bad)


def test_refuses_inputs_outside_the_bounds():
    with pytest.raises(ValueError, match="outside the attack's bounds"):
        PGD(0.1, bounds=(0, 1)).perturb(nn.Identity(), [[0, 255]], [0])


def test_attacks_a_recurrent_model_on_the_best_device():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    last_output = Function(lambda outputs: outputs[0][:, -1])
    model = nn.Sequential(nn.GRU(2, 3, batch_first=True), last_output).to(device)
    x, y = torch.randn(8, 5, 2, device=device), torch.arange(8, device=device) % 3
    moved = PGD(0.5).perturb(model, x, y)
    before, after = (nn.functional.cross_entropy(model(z), y, reduction="none") for z in (x, moved))
    assert (after > before).all() and torch.backends.cudnn.enabled
