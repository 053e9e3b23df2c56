"""Saving pixels in the formats that datasets come in."""

import av
import h5py
import numpy as np
import soundfile
import torch
from PIL import Image


def save_hdf5(path, pixels):
    with h5py.File(path, "w") as file:
        file["x"] = pixels


def save_video(path, pixels):
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", 1, width=16, height=16)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)) + stream.encode())


SAVERS = {
    "png": lambda path, pixels: Image.fromarray(pixels).save(path),
    "wav": lambda path, pixels: soundfile.write(path, pixels.ravel() / 256, 8000),
    "h5": save_hdf5,
    "mp4": save_video,
    "npy": np.save,
    "pt": lambda path, pixels: torch.save(torch.from_numpy(pixels), path),
}
