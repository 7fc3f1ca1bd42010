"""Contacts between two boxes, by the rules that MuJoCo had until 3.3.7.

LIBERO's objects are built of boxes, and many of its start states begin with one sunk into another. Those
settle as published only under these rules:

1. The normal is the axis of least overlap. An axis across two edges wins by any lead.
2. Contacts are the corners of the patch that two faces share, seen along the normal. Across two edges, only
   the first of the first box's own corners counts.
3. On a face's own axis, a contact reports half its depth, and a tilted box touches by an edge or a corner.
4. A contact that lies outside one box, and not well inside the other, is dropped.

Vectors are tuples, so that nothing is allocated. The entry point is here because numba's cache notices
changes to this file alone.
"""

import math
from typing import Any, NamedTuple

import numba
from numba import float64, int32, uintp
from numba.core.types import CPointer, ExternalFunction
from numba.extending import intrinsic

Vector = tuple[float, float, float]

INSTALLED_COLLIDER = "ctxrl_installed_box_collider"
MARK = 3.37  # A model that holds this at `Offsets.mark` gets these rules.
MOST_CONTACTS = 8  # What MuJoCo has room for.
CONTACT_SIZE = 10  # mjPreContact: distance, position, normal and tangent.
PARALLEL = 1e-15
EDGE_LEAD = 1 - 1e-12
STEEP = 0.5  # The sine of 30 degrees.
SURFACE_BAND = 1.01

_installed_collider: Any = ExternalFunction(
    INSTALLED_COLLIDER, int32(uintp, uintp, uintp, int32, int32, float64)
)
_compiled = numba.njit(error_model="numpy")


class Offsets(NamedTuple):
    """In bytes, from the start of mjModel for the first two and of mjData for the others."""

    mark: int
    geom_size: int
    geom_xpos: int
    geom_xmat: int


class Box(NamedTuple):
    centre: Vector
    axes: tuple[Vector, Vector, Vector]
    half_sides: Vector


@_compiled
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_compiled
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@_compiled
def _scaled(a: Vector, scale: float) -> Vector:
    return a[0] * scale, a[1] * scale, a[2] * scale


@_compiled
def _moved(a: Vector, direction: Vector, distance: float) -> Vector:
    return a[0] + direction[0] * distance, a[1] + direction[1] * distance, a[2] + direction[2] * distance


@_compiled
def _in_frame(box: Box, a: Vector) -> Vector:
    return _dot(box.axes[0], a), _dot(box.axes[1], a), _dot(box.axes[2], a)


@_compiled
def _reach(box: Box, direction: Vector) -> float:
    x, y, z = _in_frame(box, direction)
    return _dot(box.half_sides, (abs(x), abs(y), abs(z)))


@_compiled
def _nearest_axis(box: Box, direction: Vector) -> int:
    x, y, z = _in_frame(box, direction)
    return 0 if abs(x) >= max(abs(y), abs(z)) else 1 if abs(y) >= abs(z) else 2


@_compiled
def _extent(box: Box, point: Vector, margin: float) -> float:
    """Below 1 inside the box, and above 1 outside."""
    x, y, z = _in_frame(box, _moved(point, box.centre, -1.0))
    a, b, c = box.half_sides
    return max(abs(x) / (a + margin), abs(y) / (b + margin), abs(z) / (c + margin))


@_compiled
def _least_overlap(first: Box, second: Box, margin: float) -> tuple[float, Vector, int]:
    """The overlap, its normal from first to second, and whose face gives it: 1, 2, or 0 for two edges."""
    apart = _moved(second.centre, first.centre, -1.0)
    least, normal, owner = math.inf, apart, 0
    for index in range(6):
        near, far = (second, first) if index % 2 else (first, second)
        axis = near.axes[index // 2]
        overlap = near.half_sides[index // 2] - abs(_dot(apart, axis)) + _reach(far, axis)
        if overlap < least:
            least, normal, owner = overlap, axis, 1 + index % 2
        if least < -margin:
            return least, normal, owner
    for index in range(9):
        axis = _cross(first.axes[index // 3], second.axes[index % 3])
        length = math.sqrt(_dot(axis, axis))
        if length >= PARALLEL:
            axis = _scaled(axis, 1 / length)
            overlap = _reach(first, axis) - abs(_dot(apart, axis)) + _reach(second, axis)
            if overlap < least * EDGE_LEAD:
                least, normal, owner = overlap, axis, 0
    return least, _scaled(normal, math.copysign(1.0, _dot(apart, normal))), owner


@_compiled
def _leading_face(box: Box, normal: Vector, steepest: float) -> tuple[Vector, Vector, Vector]:
    """The corner that is furthest against `normal`, and the two sides from it. One too steep is zero."""
    slopes, across = _in_frame(box, normal), _nearest_axis(box, normal)

    def side(axis: int) -> Vector:
        return _scaled(box.axes[axis], math.copysign(2 * box.half_sides[axis], slopes[axis]))

    corner = _moved(_moved(_moved(box.centre, side(0), -0.5), side(1), -0.5), side(2), -0.5)
    u, v = (across + 1) % 3, (across + 2) % 3
    return corner, _scaled(side(u), abs(slopes[u]) < steepest), _scaled(side(v), abs(slopes[v]) < steepest)


@_compiled
def _facing(box: Box, direction: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """The centre of the face that looks that way, and the box's axes turned to put z out of that face."""
    axis = _nearest_axis(box, direction)
    sign = math.copysign(1.0, _dot(box.axes[axis], direction))
    outward = _scaled(box.axes[axis], sign)
    x_axis = (_scaled(box.axes[2], -sign), box.axes[0], _scaled(box.axes[0], sign))[axis]
    return _moved(box.centre, outward, box.half_sides[axis]), x_axis, _cross(outward, x_axis), outward


@_compiled
def _collide(first: Box, second: Box, margin: float, contacts: Any) -> int:
    overlap, normal, owner = _least_overlap(first, second, margin)
    if overlap < -margin:
        return 0
    base, guest, up = (second, first, _scaled(normal, -1.0)) if owner == 2 else (first, second, normal)

    # Coordinates on the base's face: two along its sides, and the height above it along `up`.
    origin, x_axis, y_axis, outward = _facing(base, up)
    limits = (_reach(base, x_axis), _reach(base, y_axis))

    def on_face(a: Vector) -> Vector:
        height = _dot(a, outward) / _dot(up, outward)
        foot = _moved(a, up, -height)
        return _dot(foot, x_axis), _dot(foot, y_axis), height

    def add(count: int, point: Vector) -> int:
        x, y, height = point
        position = _moved(_moved(_moved(origin, x_axis, x), y_axis, y), up, height / 2)
        extents = _extent(first, position, margin), _extent(second, position, margin)
        wanted = max(extents) <= SURFACE_BAND or min(extents) < 1 / SURFACE_BAND
        for start in range(0, count * CONTACT_SIZE, CONTACT_SIZE):
            wanted &= position != (contacts[start + 1], contacts[start + 2], contacts[start + 3])
        wanted &= height <= margin and count < MOST_CONTACTS
        if wanted:
            distance = height / 2 if owner else height
            for field, value in enumerate((distance,) + position + normal + (0.0, 0.0, 0.0)):  # noqa: RUF005
                contacts[count * CONTACT_SIZE + field] = value
        return count + wanted

    corner, one, other = _leading_face(guest, up, STEEP if owner else math.inf)
    corner, one, other = on_face(_moved(corner, origin, -1.0)), on_face(one), on_face(other)
    second_corner, third_corner = _moved(corner, one, 1.0), _moved(corner, other, 1.0)

    count = 0
    for start, side in ((corner, one), (corner, other), (second_corner, other), (third_corner, one)):
        for border in range(4):  # Where the guest's edges cross the base's.
            axis, sign = border // 2, border % 2 * 2 - 1
            if abs(side[axis]) > PARALLEL:
                along = (sign * limits[axis] - start[axis]) / side[axis]
                crossing = _moved(start, side, along)
                if 0 <= along <= 1 and abs(crossing[1 - axis]) <= limits[1 - axis]:
                    count = add(count, crossing)
    area = one[0] * other[1] - one[1] * other[0]
    for index in range(4 if area else 0):  # The base's corners that lie under the guest.
        x, y = (index // 2 * 2 - 1) * limits[0], (index % 2 * 2 - 1) * limits[1]
        s = ((x - corner[0]) * other[1] - (y - corner[1]) * other[0]) / area
        t = ((y - corner[1]) * one[0] - (x - corner[0]) * one[1]) / area
        if 0 < s < 1 and 0 < t < 1:
            count = add(count, (x, y, corner[2] + s * one[2] + t * other[2]))
            if not owner:
                break
    corners = (corner, second_corner, third_corner, _moved(second_corner, other, 1.0))
    for index, point in enumerate(corners):  # The guest's that lie over the base, and always its deepest.
        if (abs(point[0]) < limits[0] and abs(point[1]) < limits[1]) or (owner and not index):
            count = add(count, point)
    return count


def _memory_of(element: Any) -> Any:
    """A compiled function that reads an address as a C array of that type."""

    def signature(_typing: Any, _address: Any) -> Any:
        def cast(context: Any, builder: Any, declared: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(declared.return_type))

        return CPointer(element)(uintp), cast

    return intrinsic(signature)


_doubles, _addresses = _memory_of(float64), _memory_of(uintp)


def compile_collider(offsets: Offsets) -> Any:
    """An `mjfCollision`. Models without the mark go to the function that MuJoCo came with."""
    mark, sizes, positions, rotations = offsets

    def collider(model: int, data: int, contacts: int, first: int, second: int, margin: float) -> int:
        if _doubles(model + mark)[0] != MARK:
            return _installed_collider(model, data, contacts, first, second, margin)

        def box(geom: int) -> Box:
            size = _doubles(_addresses(model + sizes)[0] + 24 * geom)
            p = _doubles(_addresses(data + positions)[0] + 24 * geom)
            r = _doubles(_addresses(data + rotations)[0] + 72 * geom)
            axes = (r[0], r[3], r[6]), (r[1], r[4], r[7]), (r[2], r[5], r[8])
            return Box((p[0], p[1], p[2]), axes, (size[0], size[1], size[2]))

        return _collide(box(first), box(second), margin, _doubles(contacts))

    return numba.cfunc(_installed_collider.sig, cache=True, error_model="numpy")(collider)
