"""Shape alignment and image warping. Points are `(x, y)` in 0-based pixel centers."""

from ageflow.geometry.mesh import Mesh, triangulate_shape
from ageflow.geometry.procrustes import align_shapes, compute_mean_shape
from ageflow.geometry.warp import PiecewiseAffineWarp

__all__ = ["Mesh", "PiecewiseAffineWarp", "align_shapes", "compute_mean_shape", "triangulate_shape"]
