"""Converts a fused float32 graph to float16, as far as that suits its layers. This pass changes results.

`selection` chooses the convolutions and the tensors, `expressions` converts the arithmetic between them, and
`approximations` has the functions that are computed to 11 bits. `underflow` finds the tensors that `selection` must
keep in float32 because some of their channels are tiny.
"""
