"""Compiles ahead of time the programs that a partition is likely to need, since a library cannot compile any later."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ..compiler.cpu.program_loader import CompileRequest, load_or_compile_program
from ..compiler.settings import Settings
from ..delegate.partitioning.partition_spec import InputSignature, PartitionSpec
from ..delegate.partitioning.program_provider import ProgramProvider, check_guards
from ..graph.tensor import UnsupportedError
from ..runtime.cancellation import raise_if_cancelled
from ..runtime.executable import CompiledProgram
from ..runtime.program import Program
from .trial_inputs import has_nonempty_outputs, iter_argument_guesses, iter_neighbors, iter_shape_guesses


def compile_programs(
    spec: PartitionSpec, provider: ProgramProvider, settings: Settings, required: Iterable[InputSignature]
) -> list[tuple[InputSignature, Program]]:
    """Return programs for the file's shapes, for the `required` signatures, and for other sizes of dynamic axes.

    Each program comes with a signature that it serves. Static specializations precede the symbolic programs.
    """
    search = _ProgramSearch(spec, provider)
    search.add_declared_shapes()
    specializations = []
    for signature in dict.fromkeys(required):
        code = provider.get_program(signature)
        search.add_result(signature, code)
        if isinstance(code, CompiledProgram) and code.is_symbolic and not spec.shape_arguments:
            graph = search.converter.convert(signature, spec.get_shape_pattern(signature)).graph
            with suppress(UnsupportedError):  # No static program gives the same bits as the symbolic one.
                specializations.append(
                    (signature, load_or_compile_program(CompileRequest(graph, settings, specialize=True)))
                )
    search.add_guesses()
    search.add_neighbors()
    return specializations + [(signature, code.program) for code, signature in search.signatures.items()]


class _ProgramSearch:
    """The distinct programs that `provider` has returned for `spec`."""

    def __init__(self, spec: PartitionSpec, provider: ProgramProvider) -> None:
        self.converter = provider.create_converter()
        self.signatures: dict[CompiledProgram, InputSignature] = {}
        """The first signature for which each program was returned."""
        self._spec = spec
        self._provider = provider

    def add_result(self, signature: InputSignature, code: object) -> None:
        """Record `code`, which the provider has returned for `signature`, if it is a program."""
        if isinstance(code, CompiledProgram):
            self.signatures.setdefault(code, signature)

    def add_declared_shapes(self) -> None:
        """Compile for the file's shapes and for its dynamic axes, as far as those are supported."""
        signatures = [self._spec.declared_signature] if self._spec.has_valid_shapes else []
        signatures += self._spec.list_nonzero_count_signatures()
        if dynamic_conversion := self.converter.convert_for_dynamic_axes():
            signatures.append(dynamic_conversion[0])
        for signature in signatures:
            with suppress(UnsupportedError):
                self.add_result(signature, self._provider.get_program(signature))

    def add_guesses(self) -> None:
        """Guess shapes if there is no symbolic program yet, and shape arguments if there is no program at all."""
        for guess in iter_shape_guesses(self._spec):
            if any(code.is_symbolic for code in self.signatures):
                break
            self._try_guess(guess)
        if self._spec.shape_arguments and not self.signatures:
            for guess in iter_argument_guesses(self.converter):
                raise_if_cancelled()
                if not self._has_program(guess):
                    self._try_guess(guess)

    def add_neighbors(self) -> None:
        """Compile for the trial sizes that the guards of the symbolic programs reject."""
        for example in [signature for code, signature in self.signatures.items() if code.is_symbolic]:
            pattern = self._spec.get_shape_pattern(example)
            for trial in iter_neighbors(self._spec, example):
                raise_if_cancelled()
                if self._has_program(trial):
                    continue
                with suppress(UnsupportedError):
                    if any(0 in shape for shape in trial.shapes):  # An empty axis is never symbolic.
                        self.add_result(trial, self._provider.get_program(trial))
                    else:
                        self.add_result(trial, self._provider.get_symbolic_program(trial, pattern))

    def _try_guess(self, guess: InputSignature) -> None:
        if has_nonempty_outputs(self.converter, guess):
            self.add_result(guess, self._provider.get_symbolic_program(guess, self._spec.get_shape_pattern(guess)))

    def _has_program(self, signature: InputSignature) -> bool:
        return any(
            check_guards(code, signature) if code.is_symbolic else served == signature
            for code, served in self.signatures.items()
        )
