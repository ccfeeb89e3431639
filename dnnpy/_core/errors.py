"""The exceptions that dnnpy raises."""


class Error(Exception):
    """The base of every dnnpy error."""


class InvalidArguments(Error, ValueError):
    """The request is malformed."""


class Unimplemented(Error):
    """The request is well formed, but no kernel serves it on this device."""


class DeviceError(Error):
    """The driver is missing, or it failed."""


def require_instance(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        package = expected.__module__.partition(".")[0]
        raise InvalidArguments(
            f"{name} must be a {package}.{expected.__name__}, not {type(value).__name__}"
        )
