"""Which triangles could colour one of an image's samples. Most of a small frame's fall between them.

Every test errs towards keeping a triangle, by more than the rasteriser's own rounding.
"""

import math

import numba
import numpy as np

SLACK = np.float32(0.008)  # Pixels. Mesa rounds each corner to 1/256 of one.
DEPTH_SLACK = 2e-4  # Relative.
LARGE = 150  # Pixels of a bounding box. Such a triangle is quicker to draw than to test.
MOST_SAMPLES = 4  # In a pixel.
SKIP, TEST, KEEP = 0, 1, 2
BLOCK = 1024  # Triangles whose projections fit the processor's nearest cache.

_inlined = numba.njit(error_model="numpy", fastmath=True, inline="always")


@numba.njit(error_model="numpy", fastmath=True, cache=True)
def mark_visible(
    corners: np.ndarray,
    spans: np.ndarray,
    projections: np.ndarray,
    window: np.ndarray,
    samples: np.ndarray,
    near: float,
    occlude: bool,
    visible: np.ndarray,
) -> None:
    """Set `visible` for each triangle that faces the camera and may be the nearest at a sample in `window`.

    corners [9, triangles] holds x, y and z of each corner in turn. spans [geoms, 2] are ranges of triangles,
    and projections [geoms, 3, 4] give each range's pixel · depth, and depth. `window` is the least x and y,
    then the greatest, and `samples` are places within a pixel.
    """
    nearest = np.zeros((int(window[3]) + 1, int(window[2]) + 1, len(samples)), np.float32)  # As 1 / depth.
    hits = [(0, 0, 0.0) for _ in range(0)]  # A triangle, a sample, and the nearest that it could be there.
    screen, verdicts = np.empty((9, BLOCK), np.float32), np.empty(BLOCK, np.int32)
    for geom in range(len(spans)):
        for first in range(spans[geom, 0], spans[geom, 1], BLOCK):
            count = min(BLOCK, spans[geom, 1] - first)
            _project(corners, first, count, projections[geom], screen)
            _sort_out(screen, count, window, samples, np.float32(1 / near), verdicts)
            for row in range(count):
                if verdicts[row] == KEEP:
                    visible[first + row] = True
                elif verdicts[row] == TEST:
                    _cover(screen, row, first + row, window, samples, occlude, nearest, hits)
    depths = nearest.reshape(-1)
    for triangle, sample, closeness in hits:
        visible[triangle] |= closeness >= depths[sample]


@_inlined
def _project(corners: np.ndarray, first: int, count: int, matrix: np.ndarray, screen: np.ndarray) -> None:
    """Each corner's pixel coordinates, and 1 / depth."""
    (a, b, c, d), (e, f, g, h), (i, j, k, m) = matrix[0], matrix[1], matrix[2]
    for at in (0, 3, 6):
        xs, ys, zs = corners[at, first:], corners[at + 1, first:], corners[at + 2, first:]
        us, vs, ws = screen[at], screen[at + 1], screen[at + 2]
        for row in range(count):
            x, y, z = xs[row], ys[row], zs[row]
            w = np.float32(1) / max(i * x + j * y + k * z + m, np.float32(1e-6))
            us[row], vs[row], ws[row] = (a * x + b * y + c * z + d) * w, (e * x + f * y + g * z + h) * w, w


@_inlined
def _sort_out(
    screen: np.ndarray,
    count: int,
    window: np.ndarray,
    samples: np.ndarray,
    too_close: np.float32,
    verdicts: np.ndarray,
) -> None:
    """By bounding boxes alone, and without branches, so that it is vectorised."""
    left, bottom, right, top = window
    (s0, t0), (s1, t1) = samples[0], samples[1 % len(samples)]
    (s2, t2), (s3, t3) = samples[2 % len(samples)], samples[3 % len(samples)]
    for row in range(count):
        x0, y0, w0 = screen[0, row], screen[1, row], screen[2, row]
        x1, y1, w1 = screen[3, row], screen[4, row], screen[5, row]
        x2, y2, w2 = screen[6, row], screen[7, row], screen[8, row]
        x_low, x_high = min(x0, x1, x2) - SLACK, max(x0, x1, x2) + SLACK
        y_low, y_high = min(y0, y1, y2) - SLACK, max(y0, y1, y2) + SLACK
        width, height = x_high - x_low, y_high - y_low
        holds_a_sample = (
            (np.ceil(x_low - s0) + s0 <= x_high) & (np.ceil(y_low - t0) + t0 <= y_high)
            | (np.ceil(x_low - s1) + s1 <= x_high) & (np.ceil(y_low - t1) + t1 <= y_high)
            | (np.ceil(x_low - s2) + s2 <= x_high) & (np.ceil(y_low - t2) + t2 <= y_high)
            | (np.ceil(x_low - s3) + s3 <= x_high) & (np.ceil(y_low - t3) + t3 <= y_high)
        )
        in_window = (x_high >= left) & (x_low <= right) & (y_high >= bottom) & (y_low <= top)
        facing = (x1 - x0) * (y2 - y0) - (x2 - x0) * (y1 - y0) >= -SLACK * (width + height)
        wanted = holds_a_sample & in_window & facing
        verdict = (KEEP if width * height > LARGE else TEST) if wanted else SKIP
        cut = KEEP if min(w0, w1, w2) < 2 * too_close else SKIP  # By the near plane, or wholly behind it.
        verdicts[row] = cut if 2 * max(w0, w1, w2) > too_close else verdict


@_inlined
def _cover(
    screen: np.ndarray,
    row: int,
    triangle: int,
    window: np.ndarray,
    samples: np.ndarray,
    occlude: bool,
    nearest: np.ndarray,
    hits: list[tuple[int, int, float]],
) -> None:
    """Note each sample that the triangle may cover, and let it hide what is behind those it surely covers."""
    x0, y0, w0 = float(screen[0, row]), float(screen[1, row]), float(screen[2, row])
    x1, y1, w1 = screen[3, row] - x0, screen[4, row] - y0, screen[5, row] - w0  # From the first corner.
    x2, y2, w2 = screen[6, row] - x0, screen[7, row] - y0, screen[8, row] - w0
    area = x1 * y2 - x2 * y1
    divisor = max(abs(area), 1e-12)
    slope_x, slope_y = (w1 * y2 - w2 * y1) / divisor, (w2 * x1 - w1 * x2) / divisor
    doubt = SLACK * (abs(slope_x) + abs(slope_y)) + DEPTH_SLACK * w0 if area > 1e-4 else 1e9
    edge0 = SLACK * (abs(x2 - x1) + abs(y2 - y1))
    edge1, edge2 = SLACK * (abs(x2) + abs(y2)), SLACK * (abs(x1) + abs(y1))
    left, right = max(x0 + min(0, x1, x2) - SLACK, window[0]), min(x0 + max(0, x1, x2) + SLACK, window[2])
    bottom, top = max(y0 + min(0, y1, y2) - SLACK, window[1]), min(y0 + max(0, y1, y2) + SLACK, window[3])
    for number in range(len(samples)):
        s, t = samples[number, 0], samples[number, 1]
        for line in range(math.ceil(bottom - t), math.floor(top - t) + 1):
            for column in range(math.ceil(left - s), math.floor(right - s) + 1):
                x, y = column + s - x0, line + t - y0
                share1, share2 = x * y2 - y * x2, y * x1 - x * y1
                share0 = area - share1 - share2
                if min(share0 + edge0, share1 + edge1, share2 + edge2) < min(area, 0):
                    continue
                closeness, hidden_behind = w0 + slope_x * x + slope_y * y, nearest[line, column, number]
                if closeness + doubt >= hidden_behind:
                    sample = (line * nearest.shape[1] + column) * len(samples) + number
                    hits.append((triangle, sample, closeness + doubt))
                    if occlude and min(share0 - edge0, share1 - edge1, share2 - edge2) > 0:
                        nearest[line, column, number] = max(hidden_behind, closeness - doubt)
