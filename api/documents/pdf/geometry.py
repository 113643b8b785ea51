"""Boxes on a page, in points, with y upwards."""

from typing import NamedTuple


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def gap(self, other: "Box") -> float:
        """The horizontal distance, which is negative if they overlap."""
        return max(other.left - self.right, self.left - other.right)

    def holds_middle_of(self, other: "Box") -> bool:
        x, y = (other.left + other.right) / 2, (other.bottom + other.top) / 2
        return self.left <= x <= self.right and self.bottom <= y <= self.top

    def union(self, other: "Box") -> "Box":
        return Box(
            min(self[0], other[0]), min(self[1], other[1]), max(self[2], other[2]), max(self[3], other[3])
        )

    def turned(self, quarters: int) -> "Box":
        """Clockwise, about the origin."""
        box = self
        for _ in range(quarters):
            box = Box(box.bottom, -box.right, box.top, -box.left)
        return box

    @classmethod
    def between(cls, x: float, y: float, other_x: float, other_y: float) -> "Box":
        return cls(min(x, other_x), min(y, other_y), max(x, other_x), max(y, other_y))
