"""The record layouts and constants of 32-bit and 64-bit ELF files. The constants have the names of `<elf.h>`."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from ....graph.tensor import DType

ET_DYN = 3
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK = 1, 2, 0x6474E551
PF_X, PF_W, PF_R = 1, 2, 4
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_HASH, SHT_DYNAMIC, SHT_REL, SHT_DYNSYM = 1, 2, 3, 4, 5, 6, 9, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
DT_NULL, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME = 0, 1, 4, 5, 6, 10, 11, 14
DT_RELA, DT_RELASZ, DT_RELAENT, DT_REL, DT_RELSZ, DT_RELENT = 7, 8, 9, 17, 18, 19
DT_FLAGS_1, DF_1_NODELETE = 0x6FFFFFFB, 8


class ElfLayouts(NamedTuple):
    """The numpy dtypes of ELF records, for one word size."""

    header: DType
    segment: DType
    section: DType
    symbol: DType
    relocation: DType
    """A 32-bit relocation has no addend field. Its addend is stored in the word that is relocated."""
    relocation_type_count: int
    """The `info` of a relocation is its symbol index times this number, plus its type."""
    tag: DType


@cache
def get_elf_layouts(word_bytes: int) -> ElfLayouts:
    """Return the layouts for a machine whose pointers have `word_bytes` bytes."""

    def parse_fields(fields_32: str, fields_64: str = "") -> DType:
        """Parse fields of the form `name:bytes`, or `name` for a word. `fields_64` defaults to `fields_32`."""
        text = fields_64 if fields_64 and word_bytes == 8 else fields_32
        fields = (field.partition(":") for field in text.split())
        return np.dtype([(name, f"<u{size}" if size else f"<i{word_bytes}") for name, _, size in fields])

    return ElfLayouts(
        header=parse_fields(
            "magic:4 class:1 encoding:1 format:2 padding:8 type:2 machine:2 version:4 entry segments sections flags:4"
            " bytes:2 segment_bytes:2 segment_count:2 section_bytes:2 section_count:2 section_names:2"
        ),
        segment=parse_fields(
            "type:4 offset address physical size memory_size flags:4 alignment",
            "type:4 flags:4 offset address physical size memory_size alignment",
        ),
        section=parse_fields("name:4 type:4 flags address offset size link:4 info:4 alignment entry_size"),
        symbol=parse_fields("name:4 value size info:1 other:1 section:2", "name:4 info:1 other:1 section:2 value size"),
        relocation=parse_fields("offset info", "offset info addend"),
        relocation_type_count=2**32 if word_bytes == 8 else 2**8,
        tag=parse_fields("tag value"),
    )
