"""The package's exceptions. Each is also the built-in exception that a caller would expect."""


class ZarropsError(Exception):
    """Base of the errors below."""


class SourceError(ZarropsError, ValueError):
    """The source is not an array that can be read."""


class IsPlateError(SourceError):
    """The source is an OME-Zarr plate, where one array was wanted."""


class SourceNotFoundError(FileNotFoundError, SourceError):
    """There is no array at the path, or the process running the task cannot see it."""


class ChunkError(OSError, ZarropsError):
    """A stored object is damaged or could not be fetched."""


class LimitError(ZarropsError, ValueError):
    """The work would pass one of the ``zarrops.max-*`` settings."""


class DataChangedError(ZarropsError, ValueError):
    """Two evaluations of the same source disagreed."""


class DeviceError(ZarropsError, RuntimeError):
    """A GPU was asked for and there is none, or CuPy cannot compile kernels for it."""


class TargetError(ZarropsError, ValueError):
    """The write was refused and nothing was changed."""


class TargetExistsError(FileExistsError, TargetError):
    """Something is at the target already."""


class WriteError(OSError, ZarropsError):
    """The write failed part-way."""


class NotCarriedWarning(UserWarning):
    """``copy`` met something that it could not carry over as it was."""
