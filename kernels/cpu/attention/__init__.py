"""Attention with an online softmax. Keys and values are read in place, and scores stay in scratch memory."""
