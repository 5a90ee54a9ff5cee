"""Writes an ELF shared library. Its tables, data, code and constants each have a segment with minimal permissions."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....graph.tensor import Array, DType, round_up
from ....kernels.machines import MACHINES
from . import elf

PAGE_BYTES = 64 * 1024
"""The largest page size of an Arm kernel. Address minus file offset grows by this much from one segment to the next."""
_TAGS_OFFSET, _DATA_OFFSET, _CODE_OFFSET = 0x1E00, 0x2000, 0x6000
DATA_ADDRESS, CODE_ADDRESS = PAGE_BYTES + _DATA_OFFSET, 2 * PAGE_BYTES + _CODE_OFFSET
_CONSTANTS_ALIGNMENT = 4096

_GLOBAL_OBJECT, _GLOBAL_FUNCTION = 0x11, 0x12
_SECTION_INDICES = {
    name: index
    for index, name in enumerate(
        (".dynsym", ".dynstr", ".hash", ".rel.dyn", ".dynamic", ".data", ".text", ".rodata", ".shstrtab"), 1
    )
}
_SEGMENT_COUNT = 6

Chunk = bytes | Array


def compute_constants_address(code_bytes: int) -> int:
    """Return the address of the constants in a library that has `code_bytes` bytes of code."""
    return CODE_ADDRESS + round_up(code_bytes, _CONSTANTS_ALIGNMENT) + PAGE_BYTES


class _Extent(NamedTuple):
    """The location of a section or segment, in memory and in the file."""

    address: int
    offset: int
    size: int


class SharedLibrary(NamedTuple):
    """The contents of a shared library. Addresses are relative to its load address."""

    machine: str
    code: Sequence[Chunk]
    data: bytes
    exports: Mapping[str, int]
    """The address of each exported function or object."""
    imports: Mapping[str, int]
    """For each imported function, the offset in `data` at which the loader stores its address."""
    pointers: Mapping[int, int]
    """For some offsets in `data`, the address in this library that the loader stores there."""
    needed: Sequence[str] = ("libc.so.6",)
    is_nodelete: bool = False
    """Whether the library stays loaded after `dlclose`."""
    constants: Sequence[Chunk] = ()

    def write(self, path: Path) -> None:
        """Write to a temporary file and rename it to `path`, since a program may have the old file mapped.

        The SONAME is `path.name`, so that a program linked with the library finds it on the loader's search path.
        """
        temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with temporary_path.open("wb") as file:
                file.writelines(map(memoryview, _ElfWriter(self).iter_chunks(soname=path.name)))
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


class _ElfWriter:
    """Lays out the file of one library."""

    def __init__(self, library: SharedLibrary) -> None:
        self._library = library
        self._machine = MACHINES[library.machine]
        self._layouts = elf.get_elf_layouts(self._machine.word_bytes)
        self._has_addends = self._machine.word_bytes == 8
        self._prefix = bytearray(self._layouts.header.itemsize + _SEGMENT_COUNT * self._layouts.segment.itemsize)
        """The part of the file that precedes the code."""
        self._extents: dict[str, _Extent] = {}
        """The location of each section that has been laid out, by name."""

    def iter_chunks(self, soname: str) -> Iterator[Chunk]:
        """Yield the contents of the file in order."""
        library = self._library
        self._append_loader_sections(soname)
        self._prefix += bytes(_CODE_OFFSET - len(self._prefix))

        # strip and objcopy discard the table of section names and write a new one, so it cannot be part of .dynstr.
        names = [name.replace(".rel.", ".rela.") if self._has_addends else name for name in _SECTION_INDICES]
        name_table, name_offsets = _build_string_table(names)
        code_bytes = sum(map(len, library.code))
        constant_bytes = sum(map(len, library.constants))
        rodata_offset = _CODE_OFFSET + round_up(code_bytes, _CONSTANTS_ALIGNMENT)
        # strip and objcopy size a segment from its sections, so .rodata includes the padding that keeps it non-empty.
        rodata_bytes = round_up(constant_bytes + 1, 8)
        names_offset = rodata_offset + rodata_bytes
        section_headers_offset = round_up(names_offset + len(name_table), 8)
        if section_headers_offset + 4 * PAGE_BYTES >= 2 ** (8 * self._machine.word_bytes - 1):
            raise ValueError(f"a library of {section_headers_offset / 1e9:.1f} GB is too large for a 32-bit system")
        self._extents[".text"] = _Extent(CODE_ADDRESS, _CODE_OFFSET, code_bytes)
        self._extents[".rodata"] = _Extent(compute_constants_address(code_bytes), rodata_offset, rodata_bytes)
        self._extents[".shstrtab"] = _Extent(0, names_offset, len(name_table))

        headers = self._pack_file_header(section_headers_offset) + self._pack_segment_headers()
        yield headers + self._prefix[len(headers) :]
        yield from library.code
        yield bytes(rodata_offset - _CODE_OFFSET - code_bytes)
        yield from library.constants
        yield bytes(rodata_bytes - constant_bytes)
        yield name_table.ljust(section_headers_offset - names_offset, b"\0")
        yield self._pack_section_headers([name_offsets[name] for name in names])

    def _append_section(self, name: str, contents: bytes, offset: int = 0, address: int = 0) -> int:
        """Add a section to the prefix and return its address. By default it comes next, and is mapped at its offset."""
        offset = offset or round_up(len(self._prefix), 8)
        self._prefix += bytes(offset - len(self._prefix)) + contents
        self._extents[name] = _Extent(address or offset, offset, len(contents))
        return address or offset

    def _append_loader_sections(self, soname: str) -> None:
        """Add the symbols, the relocations, the dynamic tags and the data that the relocations apply to."""
        library, layouts = self._library, self._layouts
        strings, string_offsets = _build_string_table([soname, *library.needed, *library.imports, *library.exports])
        symbols = [{}, *({"name": string_offsets[name], "info": _GLOBAL_FUNCTION} for name in library.imports)]
        for name, address in library.exports.items():
            info, section = (_GLOBAL_FUNCTION, ".text") if address >= CODE_ADDRESS else (_GLOBAL_OBJECT, ".data")
            symbols.append(
                {"name": string_offsets[name], "info": info, "section": _SECTION_INDICES[section], "value": address}
            )
        # The hash table has one bucket, whose chain visits every symbol from the last to the first.
        hash_table = np.array([1, len(symbols), len(symbols) - 1, 0, *range(len(symbols) - 1)], "<u4")
        relocations, data = self._build_relocations()
        relocation_tags = (elf.DT_REL, elf.DT_RELSZ, elf.DT_RELENT)
        if self._has_addends:
            relocation_tags = (elf.DT_RELA, elf.DT_RELASZ, elf.DT_RELAENT)
        address_tag, size_tag, entry_size_tag = relocation_tags

        tags = [(elf.DT_NEEDED, string_offsets[name]) for name in library.needed]
        tags += [
            (elf.DT_SONAME, string_offsets[soname]),
            (elf.DT_SYMTAB, self._append_section(".dynsym", _pack_records(layouts.symbol, symbols))),
            (elf.DT_STRTAB, self._append_section(".dynstr", strings)),
            (elf.DT_HASH, self._append_section(".hash", hash_table.tobytes())),
            (address_tag, self._append_section(".rel.dyn", relocations)),
            (elf.DT_SYMENT, layouts.symbol.itemsize),
            (elf.DT_STRSZ, len(strings)),
            (size_tag, len(relocations)),
            (entry_size_tag, layouts.relocation.itemsize),
        ]
        if library.is_nodelete:
            tags.append((elf.DT_FLAGS_1, elf.DF_1_NODELETE))
        tags.append((elf.DT_NULL, 0))
        self._append_section(".dynamic", np.array(tags, layouts.tag).tobytes(), _TAGS_OFFSET, PAGE_BYTES + _TAGS_OFFSET)
        self._append_section(".data", data, _DATA_OFFSET, DATA_ADDRESS)

    def _build_relocations(self) -> tuple[bytes, bytes]:
        """Return the dynamic relocations, and the library's data with their addends stored in place."""
        symbol_type, relative_type = self._machine.dynamic_relocation_types
        word_bytes = self._machine.word_bytes
        data = bytearray(self._library.data)
        relocations = []
        for symbol_index, offset in enumerate(self._library.imports.values(), 1):
            info = symbol_index * self._layouts.relocation_type_count + symbol_type
            relocations.append({"offset": DATA_ADDRESS + offset, "info": info})
        for offset, address in self._library.pointers.items():
            relocations.append({"offset": DATA_ADDRESS + offset, "info": relative_type, "addend": address})
            data[offset : offset + word_bytes] = address.to_bytes(word_bytes, "little")
        return _pack_records(self._layouts.relocation, relocations), bytes(data)

    def _pack_file_header(self, section_headers_offset: int) -> bytes:
        layouts = self._layouts
        header = {
            "magic": int.from_bytes(b"\x7fELF", "little"),
            "class": self._machine.word_bytes // 4,
            "encoding": 1,
            "format": 1,
            "type": elf.ET_DYN,
            "machine": self._machine.elf_machine,
            "version": 1,
            "segments": layouts.header.itemsize,
            "sections": section_headers_offset,
            "flags": self._machine.elf_flags,
            "bytes": layouts.header.itemsize,
            "segment_bytes": layouts.segment.itemsize,
            "segment_count": _SEGMENT_COUNT,
            "section_bytes": layouts.section.itemsize,
            "section_count": len(_SECTION_INDICES) + 1,
            "section_names": _SECTION_INDICES[".shstrtab"],
        }
        return _pack_records(layouts.header, [header])

    def _pack_segment_headers(self) -> bytes:
        relocations, tags, data = (self._extents[name] for name in (".rel.dyn", ".dynamic", ".data"))
        read_write = elf.PF_R | elf.PF_W
        segments = [
            (elf.PT_LOAD, elf.PF_R, _Extent(0, 0, relocations.offset + relocations.size), PAGE_BYTES),
            (elf.PT_LOAD, read_write, tags._replace(size=data.offset + data.size - tags.offset), PAGE_BYTES),
            (elf.PT_LOAD, elf.PF_R | elf.PF_X, self._extents[".text"], PAGE_BYTES),
            (elf.PT_LOAD, elf.PF_R, self._extents[".rodata"], PAGE_BYTES),
            (elf.PT_DYNAMIC, read_write, tags, self._machine.word_bytes),
            (elf.PT_GNU_STACK, read_write, _Extent(0, 0, 0), 16),
        ]
        headers = []
        for kind, flags, extent, alignment in segments:
            header = extent._asdict() | {"physical": extent.address, "memory_size": extent.size}
            headers.append(header | {"type": kind, "flags": flags, "alignment": alignment})
        return _pack_records(self._layouts.segment, headers)

    def _pack_section_headers(self, name_offsets: Sequence[int]) -> bytes:
        """Return the section header table. Loaders do not need it, but linkers do."""
        layouts, word_bytes = self._layouts, self._machine.word_bytes
        symbols, strings = _SECTION_INDICES[".dynsym"], _SECTION_INDICES[".dynstr"]
        relocation_type = elf.SHT_RELA if self._has_addends else elf.SHT_REL
        field_names = ("type", "flags", "link", "info", "entry_size")
        sections = {
            ".dynsym": (elf.SHT_DYNSYM, elf.SHF_ALLOC, strings, 1, layouts.symbol.itemsize),
            ".dynstr": (elf.SHT_STRTAB, elf.SHF_ALLOC),
            ".hash": (elf.SHT_HASH, elf.SHF_ALLOC, symbols, 0, 4),
            ".rel.dyn": (relocation_type, elf.SHF_ALLOC, symbols, 0, layouts.relocation.itemsize),
            ".dynamic": (elf.SHT_DYNAMIC, elf.SHF_ALLOC | elf.SHF_WRITE, strings, 0, layouts.tag.itemsize),
            ".data": (elf.SHT_PROGBITS, elf.SHF_ALLOC | elf.SHF_WRITE),
            ".text": (elf.SHT_PROGBITS, elf.SHF_ALLOC | elf.SHF_EXECINSTR),
            ".rodata": (elf.SHT_PROGBITS, elf.SHF_ALLOC),
            ".shstrtab": (elf.SHT_STRTAB,),
        }
        headers: list[Mapping[str, int]] = [{}]  # The first section is the null section.
        for name, name_offset in zip(_SECTION_INDICES, name_offsets):
            header = dict(zip(field_names, sections[name])) | self._extents[name]._asdict()
            headers.append(header | {"name": name_offset, "alignment": word_bytes})
        return _pack_records(layouts.section, headers)


def _build_string_table(names: Sequence[str]) -> tuple[bytes, dict[str, int]]:
    """Return an ELF string table of `names`, and the offset of each name in it."""
    table, offsets = b"\0", {}
    for name in names:
        offsets[name] = len(table)
        table += os.fsencode(name) + b"\0"
    return table, offsets


def _pack_records(layout: DType, records: Sequence[Mapping[str, int]]) -> bytes:
    """Serialize `records`. A field that a record lacks is zero, and a key that `layout` lacks is ignored."""
    rows = [tuple(record.get(name, 0) for name in layout.names or ()) for record in records]
    return np.array(rows, layout).tobytes()
