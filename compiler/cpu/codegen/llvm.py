"""Compiles LLVM IR text to an ELF object. No other module loads LLVM, and a worker needs no other for it."""

from __future__ import annotations

from functools import cache
from typing import Any

from ....kernels.machines import MACHINES


def compile_to_object(ir_text: str, machine: str, cpu: str, features: str) -> bytes:
    """Return the ELF object of `ir_text` for `machine`. `cpu` and `features` are in LLVM's syntax."""
    import llvmlite.binding as llvm  # This keeps LLVM out of a process that has a worker to call this function.

    # A private context frees the module's constants with it, and shares nothing with other users of llvmlite.
    with llvm.create_context() as context, llvm.parse_assembly(ir_text, context) as module:
        if MACHINES[machine].word_bytes == 4:
            module.data_layout = "e-p:32:32"
        module.verify()  # LLVM would abort the process on invalid IR.
        return bytes(_get_target_machine(machine, cpu, features).emit_object(module))


@cache
def _get_target_machine(machine: str, cpu: str, features: str) -> Any:
    import llvmlite.binding as llvm  # See `compile_to_object`.

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(MACHINES[machine].triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
