"""How a device shares its memory with other libraries in the process."""

CPU, CUDA, CUDA_HOST = 1, 2, 3
"""DLPack's types of device."""


class Sharing:
    """The defaults suit main memory, where libraries have no streams. Streams are numbered as DLPack numbers them."""

    location = CPU, 0
    """The type of device, and its ordinal."""
    alignment = 16
    """Programs read another library's array in place if it starts at a multiple of this."""
    stream: int | None = None
    """The device's own, if other libraries can order their work with it."""

    def precede(self, stream: int | None) -> None:
        """Make another library's stream wait for the work enqueued so far."""

    def follow(self, stream: int | None) -> None:
        """Make later work wait for what another library's stream holds now."""
