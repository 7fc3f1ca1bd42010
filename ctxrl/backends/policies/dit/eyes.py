"""A small convolutional network for each camera, which is trained with the policy."""

import torch
import torch.nn.functional as F
from torch import nn

from ctxrl.core.nets.vision import THUMBNAIL_SIDE

PATCH, CELLS = 8, THUMBNAIL_SIDE // 8  # Pixels, and patches along a side.
PATCH_WIDTH, WIDTH, CELL_WIDTH, FEATURES = 48, 32, 8, 64
GREY, CONTRAST = 112, 32
LARGEST_SHIFT = 2  # Pixels.


class Eye(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Linear(PATCH * PATCH * 3, PATCH_WIDTH)  # On a CPU, far quicker than a convolution.
        self.neighbours = nn.Conv2d(PATCH_WIDTH, WIDTH, 3, padding=1)
        self.out = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, CELL_WIDTH),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(CELLS * CELLS * CELL_WIDTH, FEATURES),
            nn.LayerNorm(FEATURES, elementwise_affine=False),
        )

    def forward(self, thumbnails: torch.Tensor, shift: tuple[int, ...] = (0, 0)) -> torch.Tensor:
        """uint8 [batch, side · side · 3] to [batch, FEATURES]"""
        pixels = thumbnails.unflatten(1, (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3))
        pixels = pixels.roll(shift, (1, 2)) if any(shift) else pixels
        patches = pixels.reshape(-1, CELLS, PATCH, CELLS, PATCH * 3).transpose(2, 3).flatten(3).float()
        # Normalising the weights instead of the pixels saves two passes over them.
        weight = self.patches.weight / CONTRAST
        cells = F.linear(patches, weight, self.patches.bias - GREY * weight.sum(dim=1)).relu_()
        return self.out(self.neighbours(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
