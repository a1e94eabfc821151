"""Refusals, grouped by cause. Each message names the cause and the fix."""


class BpttError(Exception):
    """A request that was refused; nothing was stored."""


class DataError(BpttError, ValueError):
    """Events, a spec or a snapshot that cannot be used as they are."""


class UnknownFormatError(BpttError):
    """A body in a format that is not read."""


class TooLargeError(BpttError):
    """Input past a stated limit."""


class ConflictError(BpttError):
    """A request at odds with what is stored, such as a gap in offsets."""


class NotFoundError(BpttError, LookupError):
    """An unknown model, stream or snapshot."""


class DeviceError(RuntimeError):
    """A GPU is missing or has failed. It is no refusal: no request is at fault."""


class DeviceLostError(DeviceError):
    """The device that was asked for does not work at all in this process."""
