"""The quadratic aging function of both papers."""

from typing import override

import torch
from torch import Tensor

from ageflow.config.validation import validate_integer
from ageflow.estimators.linear import Linear
from ageflow.estimators.registry import ESTIMATORS


@ESTIMATORS["age"].register("quadratic")
class Quadratic(Linear):
    """Least squares on the code and its squares, with no cross terms.

    Args:
        squared_terms: The number of leading components that are squared, as in Bukar's sparse
            form. None squares all, as Lanitis does.
    """

    squared_terms: int | None

    def __init__(self, *, squared_terms: int | None = None) -> None:
        super().__init__()
        if squared_terms is not None:
            validate_integer("squared_terms", squared_terms, minimum=0)
        self.squared_terms = squared_terms

    @override
    def compute_terms(self, codes: Tensor) -> Tensor:
        return torch.cat([codes, codes[..., : self.squared_terms].square()], dim=-1)
