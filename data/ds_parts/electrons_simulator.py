"""A small Monte Carlo of electrons that cross a silicon pixel sensor. It is no replacement for Geant4.

Positions are (y, x) in pixels, and pixel (i, j) covers [i, i + 1) x [j, j + 1). Charge is in keV.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

import foldwise as fw

STEP_UM = 2.0
ELECTRON_KEV = 511.0
RADIATION_LENGTH_UM = 93_700.0
STRAGGLING = 0.7  # the sigma of a log-normal, which stands in for the long tail of a step's energy loss


class Events(NamedTuple):
    """Electrons and the charge that they left. A pixel may be listed several times."""

    points: np.ndarray  # (electrons, 2): where each one entered
    pixels: np.ndarray  # (n, 2), integers
    charge: np.ndarray  # (n,)
    owner: np.ndarray  # (n,): the row of `points`


def simulate(count: int, cfg: fw.Config, rng: np.random.Generator) -> Events:
    """Electrons that enter pixel (0, 0) straight from above, and scatter until they stop or leave the sensor."""
    losses, angles = slowing_down(cfg.beam_kev, cfg.sensor_um)
    path = scattered_paths(count, angles, rng)
    depth = path[..., 2]
    inside = np.logical_and.accumulate((depth > 0) & (depth <= cfg.sensor_um))  # one that has left stays out
    steps, owner = np.nonzero(inside)

    points = rng.random((count, 2))
    deposits = losses[steps] * rng.lognormal(-(STRAGGLING**2) / 2, STRAGGLING, len(steps))
    positions = points[owner] + path[inside][:, :2] / cfg.pixel_um
    pixels, shares = diffuse(positions, cfg.diffusion_um / cfg.pixel_um)
    charge = deposits[:, None] * shares
    return Events(points, pixels.reshape(-1, 2), charge.ravel(), owner.repeat(shares.shape[1]))


def scattered_paths(count: int, angles: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The middle of each step, in um from the entry point: (steps, electrons, 3), the last being the depth."""
    directions = np.empty((len(angles), count, 3))
    kicks = rng.standard_normal(directions.shape) * angles[:, None, None]
    direction = np.tile([0.0, 0.0, 1.0], (count, 1))
    for step, kick in enumerate(kicks):
        directions[step] = direction
        direction = direction + kick
        direction /= np.sqrt(np.square(direction).sum(axis=1, keepdims=True))
    return (directions.cumsum(axis=0) - directions / 2) * STEP_UM


@cache
def slowing_down(kev: float, sensor_um: float) -> tuple[np.ndarray, np.ndarray]:
    """For each step of a track, the mean energy lost and the scattering angle. Both grow as the electron slows."""
    losses: list[float] = []
    angles = []
    while kev > 0 and len(losses) * STEP_UM < 10 * sensor_um:
        beta2 = 1 - (1 + kev / ELECTRON_KEV) ** -2
        losses.append(min(kev, 0.23 / beta2 * STEP_UM))  # the leading term of Bethe's formula
        depth = STEP_UM / RADIATION_LENGTH_UM
        highland = 13_600 / (beta2 * (kev + ELECTRON_KEV)) * depth**0.5 * (1 + 0.038 * np.log(depth / beta2))
        angles.append(highland)
        kev -= losses[-1]
    return np.array(losses), np.array(angles)


def diffuse(positions: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """The pixels around each position, (n, k, 2), and their shares of a Gaussian cloud there, (n, k)."""
    reach = int(np.ceil(3 * sigma))
    home = np.floor(positions).astype(int)
    edges = (home - positions)[:, :, None] + np.arange(-reach, reach + 2)
    along_y, along_x = np.diff(ndtr(edges / max(sigma, 1e-9))).transpose(1, 0, 2)
    around = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
    shares = along_y[:, :, None] * along_x[:, None]
    return home[:, None] + around, shares.reshape(len(home), len(around))


def compose(events: Events, cfg: fw.Config, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Move each event by whole pixels to a random place of a noisy frame. Returns the frame and the entry points."""
    size = cfg.frame_size
    moves = rng.integers(size, size=events.points.shape) - np.floor(events.points).astype(int)
    y, x = (events.pixels + moves[events.owner]).T
    on_frame = (y >= 0) & (y < size) & (x >= 0) & (x < size)
    signal = np.bincount((y * size + x)[on_frame], events.charge[on_frame], size * size).reshape(size, size)
    noise = cfg.noise_kev * rng.standard_normal((size, size), np.float32)
    return signal + noise, events.points + moves


def sparsify(frame: np.ndarray, cfg: fw.Config) -> tuple[np.ndarray, np.ndarray]:
    """The pixels above `n_sigma` times the noise, and their charge. Of more than `max_pixels`, the brightest stay."""
    flat = frame.ravel()
    kept = np.flatnonzero(flat > cfg.n_sigma * cfg.noise_kev)
    if len(kept) > cfg.max_pixels:
        brightest_first = kept[np.argsort(-flat[kept])]
        kept = np.sort(brightest_first[: cfg.max_pixels])
    pixels = np.stack(np.unravel_index(kept, frame.shape), axis=1)
    return pixels, flat[kept].astype(np.float32)
