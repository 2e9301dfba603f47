"""Projected gradient ascent on each input: the adversary of Algorithm 1 in Wang et al."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .model import Loss, borrowed, home, row_losses, widen
from .networks import DGCNN, PointNet
from .rows import Rows

_LARGEST_LAYER = 6_000_000  # numbers; glibc maps a block of 32 MiB or more afresh at every use


@dataclass(frozen=True)
class PGD:
    """Maximise each row's loss over ``‖x' − x‖ ≤ radius``, starting from ``x``.

    Every row has its own budget, so the ambiguity set is the Wasserstein ball of order ∞.

    Parameters
    ----------
    radius : float
        In the units of ``x``. The norm runs over all of a row: a whole image or cloud.
    step : float, optional
        Length of one step, by default ``2.5 * radius / steps``.
    steps : int
    norm : {2, inf}
    bounds : (low, high), optional
        The range of valid inputs, such as ``(0, 1)`` for pixels.

    Examples
    --------
    >>> PGD(0.5, norm=math.inf).perturb(nn.Identity(), [[2.0, 0.0]], [0])
    tensor([[1.5000, 0.5000]])
    """

    radius: float
    step: float | None = None
    steps: int = 10
    norm: float = 2
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.radius < math.inf:
            raise ValueError(f"radius must be finite and at least 0, not {self.radius}")
        if self.step is not None and not 0 < self.step < math.inf:
            raise ValueError(f"step must be finite and positive, not {self.step}")
        if not isinstance(self.steps, Integral) or self.steps < 1:
            raise ValueError(f"steps must be a positive integer, not {self.steps}")
        if self.norm not in (2, math.inf):
            raise ValueError(f"norm must be 2 or inf, not {self.norm!r}")
        if self.bounds is not None and not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"bounds must be (low, high) with low < high, not {self.bounds}")

    def perturb(self, model: nn.Module, x: Any, y: Any, loss: Loss | None = None) -> Tensor:
        """The attacked inputs, shaped like ``x``. The model runs in evaluation mode, unchanged.

        ``loss(outputs, y)`` returns one value a row; the default is the cross-entropy.
        """
        rows = Rows(model, x, y, loss)
        inputs, targets = next(rows.in_order(len(rows)))
        self.check(inputs)
        with borrowed(model), torch.no_grad():
            rows.check(model.eval()(inputs[:2].clone()), targets[:2], loss)
        attacked = self.ascend(model, inputs, targets, loss)
        return attacked.to(x.device if isinstance(x, Tensor) else home(model)[0])

    def check(self, x: Tensor) -> None:
        """Refuse inputs that no point of the ball could replace."""
        if not x.is_floating_point():
            raise ValueError("PGD moves continuous inputs; for tokens use a divergence ball")
        if self.bounds is not None and (x.min() < self.bounds[0] or x.max() > self.bounds[1]):
            raise ValueError(
                f"x runs from {float(x.min()):g} to {float(x.max()):g}, outside the attack's "
                f"bounds {self.bounds}: rescale x or change the bounds"
            )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def ascend(
        self,
        model: nn.Module,
        x: Tensor,
        y: Tensor,
        loss: Loss | None,
        jit: Callable[[Any], Any] = lambda function: function,
    ) -> Tensor:
        """`perturb` for a checked batch. It never waits for the device."""
        if self.radius == 0:
            return x
        # On a processor, a large batch of clouds spends up to half its time on page faults.
        if x.is_cpu and isinstance(model, PointNet | DGCNN):
            rows = max(1, _LARGEST_LAYER // (x.shape[1] * model.widest))
            if len(x) > rows:
                pieces = zip(x.split(rows), y.split(rows), strict=True)
                return torch.cat([self.ascend(model, *piece, loss, jit) for piece in pieces])
        start, y = widen(x).reshape(len(x), -1), y.clone()
        shift, gain = torch.zeros_like(start), torch.full_like(start[:, :1], 16.0)
        room = self.bounds and (self.bounds[0] - start, self.bounds[1] - start)
        kind = "cuda" if x.is_cuda else "cpu"
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        with borrowed(model), _differentiable_in_eval(model):
            for parameter in model.eval().parameters():
                parameter.requires_grad = False
            for _ in range(self.steps):
                outputs = jit(model)((start + shift.requires_grad_()).view(x.shape).to(x.dtype))
                outputs, uphill = _uphill(outputs, y, loss)
                if not outputs.requires_grad:
                    return x
                if precision == torch.float16:  # loss scaling, row by row
                    scale = gain / _peak(widen(outputs).reshape(len(x), -1)).clamp(min=1)
                    uphill = (uphill.reshape(len(x), -1) * scale).view(outputs.shape)
                (slope,) = torch.autograd.grad(outputs, shift, uphill, materialize_grads=True)
                if precision == torch.float16:
                    gain = torch.where(slope.sum(1, keepdim=True).isfinite(), gain, 2**-6)
                shift = jit(self._advance)(shift.detach(), slope, room)
        # Rounding to the type of x must not carry a coordinate out of the ball or the bounds.
        moved = (start + shift).view(x.shape).to(x.dtype)
        too_far = (widen(moved) - widen(x)).abs_() > shift.view(x.shape).abs()
        moved = torch.where(too_far, torch.nextafter(moved, x), moved)
        return moved if self.bounds is None else moved.clamp_(*self.bounds)

    def _advance(self, shift: Tensor, slope: Tensor, room: tuple[Tensor, Tensor] | None) -> Tensor:
        """One step, and its projection on the ball and the bounds."""
        slope = slope.nan_to_num(0.0, 1e15, -1e15)
        step = 2.5 * self.radius / self.steps if self.step is None else self.step
        if self.norm == 2:
            shift = shift.addcdiv(slope, _length(slope).clamp_(min=1e-20), value=step)
            shift.div_(_length(shift).div_(self.radius).clamp_(min=1))
        else:
            shift = shift.add(slope.sign_(), alpha=step).clamp_(-self.radius, self.radius)
        return shift if room is None else shift.clamp_(*room)


def _differentiable_in_eval(model: nn.Module) -> AbstractContextManager:
    """cuDNN refuses to differentiate a recurrent layer in evaluation mode."""
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()


def _length(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _peak(rows: Tensor) -> Tensor:
    return rows.detach().abs().amax(1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)


def _uphill(outputs: Any, y: Tensor, loss: Loss | None) -> tuple[Tensor, Tensor]:
    """The outputs, and a direction of size about 1 in which they raise each row's loss.

    A loss's own gradient will not do: it rounds to zero once the model is confident. The
    cross-entropy's is a positive multiple of that of the log-odds against the label, which is
    used instead. Where another loss has gone flat (a hinge past its margin, a saturated
    softmax), its gradient is read at the same outputs shrunk towards zero.
    """
    if not isinstance(outputs, Tensor):
        losses = row_losses(outputs, y, loss)
        return losses, torch.ones_like(losses)
    values = widen(outputs.detach())
    if loss is None:
        label = y.unsqueeze(1)
        return outputs, values.scatter(1, label, -math.inf).softmax(1).scatter_(1, label, -1)

    def slope_at(point: Tensor) -> Tensor:
        losses = row_losses(point.requires_grad_().view(outputs.shape), y, loss)
        return torch.autograd.grad(losses.sum(), point)[0]

    flat = values.reshape(len(y), -1)
    shrunk = flat / (4 * _peak(flat).clamp(min=1))
    slope, unsure = slope_at(flat), slope_at(shrunk)
    agrees = (slope / _peak(slope) * unsure).sum(1, keepdim=True) >= 0
    slope = torch.where(agrees & (_peak(slope) < 1e-6 * _peak(unsure)), unsure, slope)
    return outputs, (slope / _peak(slope)).view(outputs.shape)
