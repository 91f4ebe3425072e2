"""The exceptions that Braze raises on purpose."""


class BrazeError(Exception):
    """A failure whose message is written for the user."""


class InvalidProgramError(BrazeError):
    """The program is malformed."""


class UnsupportedError(BrazeError, NotImplementedError):
    """The program is valid, but holds something that Braze cannot compile."""

    def __init__(self, what: str, source: str = "") -> None:
        super().__init__(f"Braze cannot compile {what}" + (f" (at {source})" if source else ""))

    def __reduce__(self) -> tuple:
        """Without `__init__`, which would add its words again when the error comes from another process."""
        return Exception.__new__, (type(self), *self.args)


class DeviceError(BrazeError):
    """A device, its driver or one of its libraries is missing or has failed."""


class HandlerError(DeviceError):
    """An FFI handler or a buffer callback has failed. That spoils only the results of its own program."""


class OutOfMemoryError(DeviceError):
    """The device cannot hold an allocation."""


def printable(line: str) -> str:
    """Spells out control characters, so that a name from a program cannot steer a terminal."""
    return line if line.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
