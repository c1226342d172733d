"""What a real microscope does to a simulated scan. Stacks are (tips, slices, x, y), far to near; maps (n, x, y)."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import foldwise as fw


def normalise(stacks: Tensor) -> Tensor:
    """Zero mean and unit variance in each slice. A flat slice becomes zeros."""
    centred = stacks - stacks.mean(dim=(-2, -1), keepdim=True)
    std = centred.square().mean(dim=(-2, -1), keepdim=True).sqrt()
    return centred / std.clamp(min=1e-6)


def augment(stacks: Tensor, maps: Tensor, cfg: fw.Config) -> tuple[Tensor, Tensor]:
    # Rotation, reflection, crop and slice shifts are one resampling, so that the scan is blurred only once.
    view = random_view(stacks.shape[-2:], cfg.crop, cfg.rotate, cfg.reflect)
    drift = slice_shifts(stacks.shape[0], stacks.shape[1], cfg.slice_shift)
    slices = resample(stacks.flatten(0, 1), view + drift.reshape(-1, 1, 1, 2))
    stacks = slices.unflatten(0, stacks.shape[:2])
    maps = resample(maps, view.expand(len(maps), -1, -1, -1))
    stacks = stacks + background(stacks, cfg.background_gradient) + noise(stacks, cfg.noise)
    return cut_out(stacks, cfg.cutouts, cfg.cutout_size), maps


def random_view(size: tuple[int, ...], crop: int | None, rotate: bool, reflect: bool) -> Tensor:
    """For each pixel of a turned, mirrored and cropped view, its position in the scan: (x, y, 2)."""
    shape = size
    if crop:
        if crop > min(size):
            raise fw.UsageError(f"crop is {crop}, but a scan has only {size[0]} x {size[1]} pixels.")
        shape = (crop, crop)
    turn = random_turn(rotate, reflect)
    centre = []
    axes = []
    for whole, part in zip(size, shape, strict=True):
        middle = (part - 1) / 2
        centre.append(np.random.randint(whole - part + 1) + middle)
        axes.append(torch.arange(part) - middle)
    around_centre = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
    return around_centre @ turn + torch.tensor(centre)


def random_turn(rotate: bool, reflect: bool) -> Tensor:
    """A 2 x 2 matrix."""
    angle = 0.0
    if rotate:
        angle = np.random.uniform(0, 2 * math.pi)
    turn = torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    if reflect and np.random.rand() < 0.5:
        turn[0] *= -1
    return turn


def slice_shifts(tips: int, slices: int, step: float) -> Tensor:
    """Drift in pixels, (tips, slices, 2): a random walk away from the nearest slice, which stays on its maps."""
    steps = torch.empty(tips, slices, 2).uniform_(-step, step)
    walk = steps.cumsum(dim=1)
    return walk - walk[:, -1:]


def resample(images: Tensor, positions: Tensor) -> Tensor:
    """Read each image at its own positions. Beyond the edge, the edge goes on."""
    last_pixel = torch.tensor(images.shape[-2:]) - 1
    grid = (positions * (2 / last_pixel) - 1).flip(-1)  # grid_sample counts from -1 to 1, the last axis first
    return F.grid_sample(images[:, None], grid, padding_mode="border", align_corners=True)[:, 0]


def background(stacks: Tensor, strength: float) -> Tensor:
    """A tilted plane under each stack, which rises by up to `strength` along each side."""
    slope_x, slope_y = torch.empty(2, len(stacks), 1, 1, 1).uniform_(-strength, strength)
    x = torch.linspace(-0.5, 0.5, stacks.shape[-2])
    y = torch.linspace(-0.5, 0.5, stacks.shape[-1])
    return slope_x * x[:, None] + slope_y * y


def noise(stacks: Tensor, strength: float) -> Tensor:
    """White noise, with a standard deviation of up to `strength` for each stack."""
    return torch.randn_like(stacks) * (strength * torch.rand(len(stacks), 1, 1, 1))


def cut_out(stacks: Tensor, holes: int, size: int) -> Tensor:
    """Blank up to `holes` rectangles in each stack, each in one slice and with sides of up to `size` pixels."""
    for stack in stacks:
        for _ in range(np.random.randint(holes + 1)):
            z, x, y = np.random.randint(stack.shape)
            width, height = np.random.randint(1, size + 1, 2)
            stack[z, x : x + width, y : y + height] = 0
    return stacks
