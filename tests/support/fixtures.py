"""Fixtures that write models and libraries to files, or change the target. conftest.py registers them."""

import pytest
from neonlite.graph.tensor import F16, F32
from neonlite.kernels.targets import Target, find_target
from neonlite.kernels.targets.micro_kernels import FloatMicroKernel
from neonlite.kernels.targets.neon_micro_kernels import HalfMicroKernel

from support.commands import run_neonlite
from support.net import Net, serialize_model


@pytest.fixture
def save_model(tmp_path):
    """Return a function that writes a `Net` or a serialized model to `name`.tflite, and returns the path."""

    def write_model(net, name="model"):
        path = tmp_path / f"{name}.tflite"
        path.write_bytes(serialize_model(net))
        return path

    return write_model


@pytest.fixture
def export(save_model):
    """Return a function that runs `neonlite export` with `flags` on a model, and returns the path of `name`.so."""

    def export_model(net, *flags, name="model"):
        model_path = save_model(net, name)
        library_path = model_path.with_suffix(".so")
        result = run_neonlite("export", model_path, "-o", library_path, *flags)
        assert result.returncode == 0, result.stderr
        return library_path

    return export_model


@pytest.fixture
def model_path(save_model):
    """Return the path of a model that computes `relu(-x)` for four floats."""
    net = Net()
    output = net.add_op("RELU", [net.add_op("NEG", [net.add_random_input(4)])])
    for tensor in net.subgraph.tensors:
        tensor.shape = [4]
    return save_model(net.finish(output))


class EmulatedHalfMicroKernel(FloatMicroKernel):
    """One float16 multiply-add per lane, on a CPU that has only the conversions."""

    activation = weight = F16
    max_block_terms = HalfMicroKernel.max_block_terms
    max_terms_after_bias = HalfMicroKernel.max_terms_after_bias

    def accumulate(self, sums, activations, weights):
        return (sums.cast(F32) + activations.cast(F32) * weights.cast(F32)).cast(F16)


@pytest.fixture
def float16_target(monkeypatch):
    """Give the best target float16 arithmetic. LLVM emulates it with F16C, whose conversions raise its exceptions."""
    target = find_target()
    if target.has_half_arithmetic:
        return
    if "f16c" not in target.required_features:
        pytest.skip("this CPU has neither float16 arithmetic nor F16C")
    monkeypatch.setattr(Target, "has_half_arithmetic", True)
    monkeypatch.setattr(type(target.isa), "half_micro_kernel", EmulatedHalfMicroKernel)
    multiply_add = type(target.isa).multiply_add

    def emulate_multiply_add(isa, *operands):
        """LLVM would call a library function for a float16 multiply-add."""
        if operands[0].dtype != F16:
            return multiply_add(isa, *operands)
        return multiply_add(isa, *(operand.cast(F32) for operand in operands)).cast(F16)

    monkeypatch.setattr(type(target.isa), "multiply_add", emulate_multiply_add)
