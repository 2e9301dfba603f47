"""The GPU's fast path: as much as a CPU can rehearse, and then the real thing if there is one."""

import contextlib
import copy
import random
from unittest import mock

import pytest
import torch
from deep_helpers import Function, blobs, mlp, same_weights, train
from torch import nn

from bdrlib.balls import KL
from bdrlib.deep import (
    CLOUD_ATTACK,
    DGCNN,
    IMAGE_ATTACK,
    PGD,
    RECIPES,
    Backend,
    PointNet,
    Recipe,
    WideResNet,
    evaluate,
)
from bdrlib.deep.engine import Engine
from bdrlib.deep.graphs import WARM_UP, Replayer, _Trace, replayable

OPTIONS = {
    "beta": 0.5,
    "adversary": PGD(0.3, steps=2),
    "recipe": Recipe("sgd", 0.05, batch_size=16, epochs=6),
}
NETWORKS = [
    (lambda: WideResNet(3, 1, 10), (3, 4, 4)),
    (lambda: PointNet(3, width=2), (6, 3)),
    (lambda: DGCNN(3, width=2, neighbours=3), (6, 3)),
]
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("major", "size", "passes", "expected"),
    [
        (7, 400, 10**5, (torch.float16, "inductor", True)),
        (9, 400, 10**3, (torch.bfloat16, False, True)),
        (9, 400, 10, (torch.bfloat16, False, False)),
        (9, 4, 10**5, (torch.float32, False, True)),
        (6, 400, 10**5, (torch.float32, False, True)),
    ],
)
def test_the_path_follows_the_card_and_the_run(monkeypatch, major, size, passes, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 5))
    assert Backend("cuda").resolve(nn.Linear(size, size), passes) == Backend("cuda", *expected)


@pytest.mark.parametrize(("make", "shape"), NETWORKS)
@pytest.mark.parametrize(
    ("precision", "optimizer"), [(torch.float16, "sgd"), (torch.bfloat16, "adam")]
)
def test_a_step_never_reads_a_value_back(make, shape, precision, optimizer):
    model, x, y = make(), torch.rand(4, *shape), torch.arange(4) % 3
    assert replayable(model, x, y, None)
    engine = Engine(
        model,
        x,
        y,
        None,
        PGD(0.1, steps=1, bounds=(0, 1)),
        Recipe(optimizer),
        Backend("cpu", precision),
    )
    with _Trace(x.device) as trace:
        engine.step(x, y, True)
    assert len(trace.calls) > 100 and not trace.needs_host


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls < 10 else x / 2


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)  # a new tensor at every step
        return x - self.mean


UNCAPTURABLE = [
    lambda: Function(lambda x: x if x.sum() > 0 else -x),
    lambda: Function(lambda x: x + x[x > 0].mean()),
    lambda: Function(lambda x: x if random.random() < 0.999 else -x),
    lambda: nn.BatchNorm1d(3, momentum=None),
    Counting,
    Centring,
]


@pytest.mark.parametrize("layer", UNCAPTURABLE)
def test_a_model_that_needs_python_is_not_replayed(layer):
    model = nn.Sequential(mlp(), layer())
    before = copy.deepcopy(model)
    assert replayable(model[0], *blobs(), None)
    assert not replayable(model, *blobs(), None)
    same_weights(model, before)


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_mixed_precision_learns_the_same(precision):
    full, mixed, types = mlp(dropout=0), mlp(dropout=0), set()
    mixed[0].register_forward_hook(lambda m, x, out: types.add((m.training, out.dtype)))
    train(full, *blobs(), **OPTIONS)
    train(mixed, *blobs(), **OPTIONS, backend=Backend("cpu", precision))
    assert {(True, precision), (False, precision)} <= types
    assert evaluate(mixed, *blobs())["loss"] == pytest.approx(
        evaluate(full, *blobs())["loss"], abs=0.05
    )


def test_loss_scaling_skips_an_overflowing_first_step():
    model, (x, y) = mlp(), blobs()
    engine = Engine(model, x, y, None, None, Recipe("sgd"), Backend("cpu", torch.float16))
    engine.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    engine.step(x, y, False)
    same_weights(model[0], mlp()[0])
    assert all(not moment.any() for moment in engine.state_dict()["moments"])


@pytest.mark.parametrize("works", [True, False])
def test_compiling_changes_nothing_even_when_it_fails(works):
    compiled = []

    def compiler(graph, _):
        compiled.append(graph)
        if not works:
            raise RuntimeError("no C++ compiler")
        return graph

    eager, model = mlp(), mlp()
    train(eager, *blobs(50), **OPTIONS)
    with contextlib.nullcontext() if works else pytest.warns(UserWarning, match="torch.compile"):
        train(model, *blobs(50), **OPTIONS, backend=Backend("cpu", compiler=compiler))
    same_weights(model, eager, 1e-6)
    assert len(compiled) == (3 if works else 1)  # the model in both modes, and the step of PGD


def test_channels_last_is_used_where_it_works_and_then_undone():
    for flatten, expected in (
        (lambda x: x.flatten(1), True),
        (lambda x: x.view(len(x), -1), False),
    ):
        model, layouts = nn.Sequential(nn.Conv2d(2, 16, 2), Function(flatten), nn.Linear(64, 3)), []
        model[0].register_forward_hook(
            lambda m, x, out, log=layouts: log.append(out.is_contiguous())
        )
        train(
            model, torch.rand(6, 2, 3, 3), torch.arange(6) % 3, beta=1, adversary=PGD(0.1), epochs=1
        )
        assert layouts[-1] != expected and model[0].weight.is_contiguous()
        evaluate(model, torch.rand(6, 2, 3, 3), torch.arange(6) % 3, device="cpu")
        assert layouts[-1] != expected and model[0].weight.is_contiguous()


@pytest.mark.parametrize("capture_works", [True, False])
def test_replaying_applies_each_batch_once(monkeypatch, capture_works):
    """A stand-in for CUDA in which, as there, a capture records work without doing it."""
    applied, capturing = [], []

    @contextlib.contextmanager
    def capture(graph, pool, stream):
        capturing.append(graph)
        try:
            yield
        finally:
            capturing.clear()

    def step(x, y, attacked):
        def work():
            applied.append((x.tolist(), y.tolist(), attacked))

        if not capturing:
            work()
        elif capture_works:
            capturing[0].replay = work
        else:
            raise RuntimeError("operation not permitted when stream is capturing")

    cuda = mock.MagicMock(graph=capture, CUDAGraph=mock.Mock)
    cuda.stream = lambda stream: contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    batches = [([i] * (1 + i % 2), [-i], i % 3 == 0) for i in range(12 * WARM_UP)]
    replayer = Replayer(step)
    with contextlib.nullcontext() if capture_works else pytest.warns(UserWarning, match="graphs"):
        for x, y, attacked in batches:
            replayer(torch.tensor(x), torch.tensor(y), attacked)
    assert applied == batches and len(replayer.graphs) == 4 * capture_works


@gpu
@pytest.mark.parametrize("adversary", [PGD(0.3, steps=2), KL(0.2)])
@pytest.mark.parametrize("compiler", [False, "inductor"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_gpu_graphs_match_eager_steps(adversary, compiler, optimizer, precision):
    recipe = Recipe(optimizer, 0.02, batch_size=16, epochs=20)
    losses = []
    for backend in (
        Backend("cuda", precision, False, False),
        Backend("cuda", precision, compiler, True),
    ):
        model = mlp(dropout=0)
        history = train(
            model, *blobs(50), beta=0.5, adversary=adversary, recipe=recipe, backend=backend
        )
        losses.append(history["loss"].tolist())
        assert model[0].weight.device.type == "cpu"
    assert losses[1] == pytest.approx(losses[0], abs=0.03)


@gpu
@pytest.mark.parametrize("layer", UNCAPTURABLE)
@pytest.mark.parametrize("detected", [True, False])
def test_gpu_trains_a_model_that_cannot_be_captured(monkeypatch, layer, detected):
    if not detected:
        monkeypatch.setattr("bdrlib.deep.engine.replayable", lambda *_: True)
    model = nn.Sequential(mlp(), layer())
    history = train(model, *blobs(), **OPTIONS, epochs=30, backend=Backend("cuda", graphs=True))
    assert history["loss"].tail(5).mean() < history["loss"].iloc[0]


@gpu
@pytest.mark.parametrize(
    ("make", "shape", "recipe", "attack"),
    [
        (lambda: WideResNet(100), (3, 32, 32), "cifar", IMAGE_ATTACK),
        (lambda: PointNet(40), (1024, 3), "pointnet", CLOUD_ATTACK),
        (lambda: DGCNN(40), (1024, 3), "dgcnn", CLOUD_ATTACK),
    ],
)
def test_gpu_memory_of_the_papers_settings_fits_a_t4(make, shape, recipe, attack):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    x, y, backend = (
        torch.rand(300, *shape),
        torch.arange(300) % 40,
        Backend("cuda", torch.float16, graphs=True),
    )
    train(
        make(), x, y, beta=0.5, adversary=attack, recipe=RECIPES[recipe], epochs=12, backend=backend
    )
    assert torch.cuda.max_memory_reserved() < 14e9
