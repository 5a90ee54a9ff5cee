"""Links functions of ELF objects into one position-independent image."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....graph.tensor import U8, Array
from .elf import SHF_ALLOC, SHF_EXECINSTR, SHT_PROGBITS, SHT_REL, SHT_RELA, SHT_SYMTAB, get_elf_layouts

_FUNCTION_ALIGNMENT = 64

_X86_PC32, _X86_PLT32, _ARMV7_REL32, _ARM_PAGE21 = 2, 4, 3, 275
_ARMV7_CALL, _ARM_CALL26 = 28, 283
_ARM_LOW12_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""The relocation types of `add` and of loads of 1 to 16 bytes, with the shift by which each scales its offset."""
_ARM_BRANCH, _VENEER_ALIGNMENT = 0x14000000, 16
_LAST_WORDS_OF_A_PAGE = (0xFF8, 0xFFC)
"""Cortex-A53 erratum 843419: after an `adrp` at one of these offsets, a load or store can use a wrong address."""


class LinkError(Exception):
    """Generated code has an undefined symbol or an unsupported relocation."""


class ObjectFunction(NamedTuple):
    """One function of an ELF object in which each function has its own section."""

    elf: bytes
    function_index: int = 0


def link(
    functions: Sequence[ObjectFunction],
    external_symbols: Mapping[str, int] | None = None,
    subroutines: Mapping[str, ObjectFunction] | None = None,
) -> tuple[Array, list[int]]:
    """Return the linked image and the offset of each of `functions` in it. It can be loaded at any multiple of 4 KB.

    `external_symbols` maps each symbol that the objects do not define to its distance from the start of the image.
    `subroutines` has the code of the symbols that `functions` call.
    """
    image, subroutines = bytearray(), subroutines or {}
    symbols = dict(zip(subroutines, _append_functions(image, list(subroutines.values()), {})))
    offsets = _append_functions(image, functions, {**(external_symbols or {}), **symbols})
    return np.frombuffer(image, U8), offsets


def _append_functions(
    image: bytearray, functions: Sequence[ObjectFunction], external_symbols: Mapping[str, int]
) -> list[int]:
    """Append `functions` to `image`, and return the offset of each."""
    indices_by_object: dict[bytes, set[int]] = defaultdict(set)
    for elf, index in functions:
        indices_by_object[elf].add(index)
    offsets = {elf: _append_object(image, elf, indices, external_symbols) for elf, indices in indices_by_object.items()}
    return [offsets[elf][index] for elf, index in functions]


def _append_object(
    image: bytearray, elf: bytes, function_indices: set[int], external_symbols: Mapping[str, int]
) -> dict[int, int]:
    """Append the chosen functions of `elf`, and all its data, to `image`. Return the offsets by function index."""
    layouts = get_elf_layouts(word_bytes=4 * elf[4])  # Byte 4 is the ELF class: 1 for 32 bits and 2 for 64.
    [header] = np.frombuffer(elf, layouts.header, 1)
    sections = np.frombuffer(elf, layouts.section, header["section_count"], header["sections"])

    def read_section(section: np.void) -> bytes:
        return elf[section["offset"] : section["offset"] + section["size"]]

    is_loaded = (sections["type"] == SHT_PROGBITS) & (sections["flags"] & SHF_ALLOC != 0) & (sections["size"] > 0)
    is_code = sections["flags"] & SHF_EXECINSTR != 0
    code_sections = np.flatnonzero(is_loaded & is_code).tolist()
    data_sections = np.flatnonzero(is_loaded & ~is_code).tolist()
    section_offsets = {}
    for index in [code_sections[function] for function in sorted(function_indices)] + data_sections:
        alignment = _FUNCTION_ALIGNMENT if is_code[index] else int(sections[index]["alignment"])
        image += bytes(-len(image) % alignment)
        section_offsets[index] = len(image)
        image += read_section(sections[index])

    [symbol_table] = sections[sections["type"] == SHT_SYMTAB]
    symbols = np.frombuffer(read_section(symbol_table), layouts.symbol)[["name", "section", "value"]].tolist()

    def resolve_symbol(symbol_index: int) -> int:
        name_offset, section_index, value = symbols[symbol_index]
        if section_index in section_offsets:
            return int(section_offsets[section_index] + value)
        name = read_section(sections[symbol_table["link"]])[name_offset:].partition(b"\0")[0].decode()
        if name not in external_symbols:
            raise LinkError(f"generated code refers to the undefined symbol '{name}'")
        return external_symbols[name]

    for section in sections[np.isin(sections["type"], (SHT_RELA, SHT_REL))]:
        if section["info"] not in section_offsets:
            continue
        for offset, info, *addend in np.frombuffer(read_section(section), layouts.relocation).tolist():
            symbol_index, relocation_type = divmod(info, layouts.relocation_type_count)
            image_offset = section_offsets[section["info"]] + offset
            if relocation_type == _ARM_PAGE21 and image_offset % 4096 in _LAST_WORDS_OF_A_PAGE:
                image_offset = _move_to_veneer(image, image_offset)
            _relocate(image, relocation_type, image_offset, resolve_symbol(symbol_index) + sum(addend))
    return {function: section_offsets[code_sections[function]] for function in function_indices}


def _move_to_veneer(image: bytearray, offset: int) -> int:
    """Move the Arm instruction at `offset` to the end of `image`, with branches there and back. Return its offset."""

    def encode_branch(source: int, target: int) -> bytes:
        return struct.pack("<I", _ARM_BRANCH | (target - source) // 4 % 2**26)

    image += bytes(-len(image) % _VENEER_ALIGNMENT)
    veneer = len(image)
    image += image[offset : offset + 4] + encode_branch(veneer + 4, offset + 4)
    image[offset : offset + 4] = encode_branch(offset, veneer)
    return veneer


def _relocate(image: bytearray, relocation_type: int, offset: int, target: int) -> None:
    """Patch the 32-bit word at `offset` of `image` to refer to the image offset `target`."""
    [word] = struct.unpack_from("<I", image, offset)
    if relocation_type in (_X86_PC32, _X86_PLT32, _ARMV7_REL32):  # `_ARMV7_REL32` has its addend in the word.
        word = (word + target - offset) % 2**32
    elif relocation_type in (_ARMV7_CALL, _ARM_CALL26):  # The low bits count instructions, and hold any addend.
        modulus = 2**24 if relocation_type == _ARMV7_CALL else 2**26
        word = word - word % modulus + (word + (target - offset) // 4) % modulus
    elif relocation_type == _ARM_PAGE21:
        page_delta = ((target >> 12) - (offset >> 12)) % 2**21
        word |= (page_delta & 3) << 29 | (page_delta >> 2) << 5
    elif relocation_type in _ARM_LOW12_SHIFTS:
        word |= (target & 0xFFF) >> _ARM_LOW12_SHIFTS[relocation_type] << 10
    else:
        raise LinkError(f"generated code has a relocation of the unsupported type {relocation_type}")
    struct.pack_into("<I", image, offset, word)
