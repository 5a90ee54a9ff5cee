"""Strided float convolutions by the two-parallel fast FIR algorithm, which is Winograd's F(2, 2) on pairs of taps."""
