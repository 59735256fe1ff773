"""YuNet with decoded outputs, as an exportable module."""

from itertools import pairwise

import torch
from kornia.models.yunet import YuNet
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

# The prior box sizes by grid stride, and the variances that scale the offsets and log sizes.
PRIOR_SIZES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
_OFFSET_VARIANCE, _SIZE_VARIANCE = 0.1, 0.2


class CandidateDetector(nn.Module):
    """Scores and decodes all of YuNet's prior boxes.

    Args:
        network: YuNet in evaluation mode. It is modified in place: its batch norms are folded into
            the convolutions, and its first layer takes RGB instead of BGR.
    """

    def __init__(self, network: YuNet) -> None:
        super().__init__()
        for block in list(network.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(block.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(block, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(block, norm_name, nn.Identity())
        weight = network.get_parameter("model0.conv1.weight")
        weight.data = weight.flip(1)
        self.network = network.to(memory_format=torch.channels_last).requires_grad_(False)
        # TorchScript reads attributes, but no global constants.
        self.strides, self.size_counts = list(PRIOR_SIZES), list(map(len, PRIOR_SIZES.values()))
        self.offset_variance, self.size_variance = _OFFSET_VARIANCE, _SIZE_VARIANCE
        sizes = [float(size) for sizes in PRIOR_SIZES.values() for size in sizes]
        self.prior_sizes = nn.Buffer(torch.tensor(sizes), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Detect in `(B, 3, H, W)` RGB images in [0, 255]. H and W are multiples of 32, from 64.

        Returns:
            `(B, P, 15)` rows of left, top, right, bottom, five `(x, y)` keypoints (eyes, nose and
            mouth corners) and a score in [0, 1]. Coordinate 0 is the outer edge of the image.
        """
        outputs = self.network(images)
        scores = (outputs["conf"][..., 1:] * outputs["iou"].clamp(0, 1)).sqrt()
        priors = self.compute_priors(images.shape[2], images.shape[3])
        offsets = outputs["loc"].unflatten(2, [7, 2])
        points = priors[:, None, :2] + offsets * (self.offset_variance * priors[:, None, 2:])
        radii = priors[:, 2:] / 2 * (offsets[:, :, 1] * self.size_variance).exp()
        centers = points[:, :, 0]
        return torch.cat([centers - radii, centers + radii, points[:, :, 2:].flatten(2), scores], 2)

    def compute_priors(self, height: int, width: int) -> Tensor:
        """Return `(P, 3)` rows of x, y and size in pixels. kornia's loop is slower than YuNet."""
        grids: list[Tensor] = []
        for index, sizes in enumerate(self.prior_sizes.split(self.size_counts)):
            stride = self.strides[index]
            ys = (torch.arange(height // stride, device=sizes.device) + 0.5) * stride
            xs = (torch.arange(width // stride, device=sizes.device) + 0.5) * stride
            y, x, size = torch.meshgrid([ys, xs, sizes], indexing="ij")
            grids.append(torch.stack([x, y, size], dim=3).flatten(0, 2))
        return torch.cat(grids)
