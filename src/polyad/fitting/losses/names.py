"""The registry of the losses that `cp` accepts."""

from polyad.fitting.losses.base import Loss, SquaredLoss
from polyad.fitting.losses.huber import HuberLoss
from polyad.fitting.losses.poisson import PoissonLoss

# The keys are the values of the argument `loss`, and are recorded in saved fits.
LOSSES: dict[str, type[Loss]] = {"squares": SquaredLoss, "poisson": PoissonLoss, "huber": HuberLoss}
