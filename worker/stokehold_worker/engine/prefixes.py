"""How far two arrays begin alike."""

from typing import Any

from numpy.typing import NDArray


def common_length(one: NDArray[Any], other: NDArray[Any]) -> int:
    if not (length := min(len(one), len(other))):
        return 0
    first = int((one[:length] != other[:length]).argmax())
    return length if one[first] == other[first] else first
