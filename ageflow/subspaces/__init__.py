"""Linear subspaces that encode vectors as a few scores, and decode them."""

from ageflow.subspaces.pca import PCA
from ageflow.subspaces.pls import PLS

__all__ = ["PCA", "PLS"]
