"""Preprocessing of images, camera frames and audio into model inputs, and postprocessing into labels and boxes."""
