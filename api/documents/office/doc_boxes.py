"""The check boxes of a form in Word 97 to 2003. Their state lies apart, in the stream `Data`."""

import struct

_UNSET = 25
_FORM_DATA = 68  # where it begins in its record


def is_ticked(data: bytes, location: int) -> bool | None:
    """None if there is no check box at `location`."""
    try:
        version, bits, name_length = struct.unpack_from("<IH4xH", data, location + _FORM_DATA)
        (default,) = struct.unpack_from("<H", data, location + _FORM_DATA + 14 + 2 * name_length)
    except struct.error:
        return None
    if version != 0xFFFFFFFF or bits & 3 != 1:
        return None
    state = bits >> 2 & 31
    return bool(default if state == _UNSET else state)
