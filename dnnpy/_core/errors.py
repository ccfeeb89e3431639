"""The exceptions that dnnpy raises."""


class Error(Exception):
    """The base of every dnnpy error."""


class InvalidArguments(Error, ValueError):
    """The request is malformed."""


class Unimplemented(Error):
    """The request is well formed, but no kernel serves it on this device."""


class DeviceError(Error):
    """The OpenCL driver is missing, or it failed."""
