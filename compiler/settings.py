"""The settings with which a graph is compiled."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..kernels.targets import Target


class TunedChoices(NamedTuple):
    """The choices in a tuning file, by layer name."""

    methods: tuple[tuple[str, str], ...] = ()
    """Pairs of a layer name and a method. A method that the layer lacks, or that rounds differently, is ignored."""
    band_scale: float = 1.0
    """Bands are planned for the target's cache size times this factor."""
    float16: tuple[str, ...] = ()
    bfloat16: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settings:
    """The target, the cache directory, and every option that affects the generated code."""

    target: Target = field(repr=False)
    cache_directory: Path | None = field(default=None, repr=False)
    fuse: bool = True
    """If it is false, no layers are fused, and each uses its simplest method."""
    fast_math: bool = False
    memory_plan: str = "offsets"
    half_precision: bool = False
    """Whether float convolutions run in float16. It is set only for a target with float16 arithmetic."""
    float32_layers: tuple[str, ...] = ()
    """The names of layers and graph inputs that stay in float32, as do the convolutions that read them."""
    overrides: tuple[tuple[str, str], ...] = ()
    """Pairs of a layer name pattern and a method prefix. The last pair that applies to a layer takes precedence."""
    tuned: TunedChoices = TunedChoices()  # noqa: RUF009
    measured_layers: tuple[str, ...] = ()
    """The names of the float32 layers for which a run reports whether float16 could hold their outputs."""
    exact_cache_bytes: int = 0
    """The target's cache size if a program with bands for another size must not be reused, and otherwise 0."""
    shares_weights: bool = field(default=True, repr=False)
    """Whether large weights go to the shared weight store. The pipeline derives this from the graph."""

    @property
    def uses_float16(self) -> bool:
        return self.half_precision or bool(self.tuned.float16)

    @property
    def has_reduced_precision(self) -> bool:
        return self.uses_float16 or self.fast_math or bool(self.tuned.bfloat16)

    def without_float16(self) -> "Settings":
        """Return these settings with every layer in float32."""
        return replace(self, half_precision=False, tuned=self.tuned._replace(float16=()))

    @property
    def key(self) -> str:
        """The settings that affect a program, as text for a cache key."""
        return f"{self.target.machine} {self.target.name} {self}"
