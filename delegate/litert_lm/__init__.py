"""Attaches to LiteRT-LM, which links its own LiteRT and takes neither delegates nor an accelerator directory."""
