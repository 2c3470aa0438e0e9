"""Pixel values of more than 8 bits: which value is white.

A 16-bit file often holds a sensor's 10, 12 or 14 bits, and does not say so. The user does, with ``bits``.
"""

import numpy as np

from depthguard.errors import DepthguardError, warn

_SPARE_BITS = 2  # a 14-bit sensor leaves this many of 16 unused
_MOST_LOW_SHARE = 0.01
_NEARLY_BLACK = 1024


def scaled(values: np.ndarray, stated_bits: int, sensor_bits: int | None) -> np.ndarray:
    """Floats in [0, 1] if the sensor's depth is given, and else the top 8 of the stated bits, as uint8."""
    if values.dtype == np.uint8 and stated_bits == 8:
        return values

    is_float = values.dtype.kind == "f"
    bits = sensor_bits if sensor_bits and stated_bits > 8 else stated_bits
    highest = values.max(initial=0)

    if is_float and 0 <= values.min(initial=0) <= highest <= 1:
        return values.astype(np.float32) if sensor_bits else np.rint(values * 255.0).astype(np.uint8)
    if is_float or values.min(initial=0) < 0 or (bits > 16 and not sensor_bits):
        raise DepthguardError(
            "its pixels have no fixed range, as they are negative, of over 16 bits, or floats over 1; "
            "save it with 8 or 16 unsigned bits, or as floats in [0, 1]"
        )

    white = 2**bits - 1
    if int(highest) > white:
        fix = "give the sensor's depth with --bits" if sensor_bits else "save it again"
        raise DepthguardError(f"the pixel value {highest} does not fit in {bits} bits; {fix}")

    if sensor_bits or bits < 8:
        return values.astype(np.float32) / np.float32(white)

    if bits == 16:
        warn_if_dark(int(highest), bits)
    return (values >> (bits - 8)).astype(np.uint8)


def refuse_low_values(values: np.ndarray, sensor_bits: int | None) -> None:
    """For a deep grey file. Scaled, values under 256 are black, but Pillow's ``convert`` shows only them."""
    if sensor_bits or values.dtype.kind == "f" or values.dtype == np.uint8:
        return

    low_share = np.count_nonzero((values > 0) & (values < 256)) / values.size
    if low_share > _MOST_LOW_SHARE or 0 < values.max() < _NEARLY_BLACK:
        raise DepthguardError(
            "it has more than 8 bits and low values, which some programs read as black and others as a "
            "picture; save it in 8 bits, or give the depth with --bits (bits=), such as 12 or 16"
        )


def warn_if_dark(highest: int, bits: int) -> None:
    """The text names no file and no value, so that a folder of such images gives one warning."""
    if highest < 2 ** (bits - _SPARE_BITS):
        warn(
            f"a {bits}-bit image leaves its top bits unused, so it is read as nearly black: fit with the "
            f"sensor's depth, such as --bits 12 (bits=12), or with --bits {bits} if the images are just dark"
        )
