"""The CPU architectures that NeonLite writes code for. Workers import this module, so it must not need numpy."""

from typing import NamedTuple


class Machine(NamedTuple):
    """The ABI of one architecture."""

    triple: str
    """The LLVM target triple."""
    word_bytes: int
    """The size of a pointer."""
    elf_machine: int
    elf_flags: int
    dynamic_relocation_types: tuple[int, int]
    """The ELF relocation types for the address of a symbol, and for an address inside the library itself."""


ARMV7 = "armv7l"
MACHINES = {
    "x86_64": Machine("x86_64-unknown-linux-gnu", 8, 62, 0, (1, 8)),
    "aarch64": Machine("aarch64-unknown-linux-gnu", 8, 183, 0, (257, 1027)),
    # The flags select version 5 of the EABI and the hard-float calling convention.
    ARMV7: Machine("arm-unknown-linux-gnueabihf", 4, 40, 0x5000400, (2, 23)),
}
"""The architectures, by the names that `uname -m` prints."""
