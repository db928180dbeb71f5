"""Rendering without a display: through EGL on a GPU, and through OSMesa on CPUs.

As a program, this prints EGL's number for the first GPU that CUDA shows it, if EGL has one.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_ssize_t, c_void_p

NO_RENDERER = (
    "this node cannot render: it has neither a GPU with EGL (libEGL.so.1 and NVIDIA's "
    "libEGL_nvidia.so.0) nor OSMesa (libOSMesa.so.8)"
)
NO_EGL = "EGL does not find the GPU, so frames are rendered on CPUs, which is far slower"
_EGL_CUDA_DEVICE_NV = 0x323A
_MOST_DEVICES = 64


def render_without_display() -> None:
    """Chooses how this process renders, unless the user has. Call it before MuJoCo is imported."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # for pygame
    os.environ.setdefault("LP_NUM_THREADS", "0")  # each simulator has about one core
    if os.environ.get("MUJOCO_GL", "egl") != "egl":
        return
    if device := os.environ.get("MUJOCO_EGL_DEVICE_ID") or _egl_device():
        os.environ.update(MUJOCO_GL="egl", MUJOCO_EGL_DEVICE_ID=device)
    elif "MUJOCO_GL" not in os.environ:
        os.environ["MUJOCO_GL"] = "osmesa" if _library("libOSMesa.so.8") else "disable"


def can_render() -> bool:
    return os.environ["MUJOCO_GL"] != "disable"


def wastes_gpu() -> bool:
    """Whether this process was given a GPU, and renders without it."""
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES")) and os.environ["MUJOCO_GL"] == "osmesa"


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _egl_device() -> str:
    """Another process asks, because the forks of one that has met the driver cannot use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return ""
    asked = subprocess.run([sys.executable, "-I", __file__], capture_output=True, text=True)
    return asked.stdout.strip()


def _first_gpu() -> int | None:
    """EGL lists all of a node's devices in an order of its own, whichever CUDA is told to show."""
    if not (egl := _library("libEGL.so.1")):
        return None
    egl.eglGetProcAddress.argtypes, egl.eglGetProcAddress.restype = [c_char_p], c_void_p
    addresses = [egl.eglGetProcAddress(b"eglQueryDevice%sEXT" % n) for n in (b"s", b"Attrib")]
    if not all(addresses):
        return None
    list_devices = ctypes.CFUNCTYPE(c_int, c_int, POINTER(c_void_p), POINTER(c_int))(addresses[0])
    ask = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_ssize_t))(addresses[1])
    devices, count, ordinal = (c_void_p * _MOST_DEVICES)(), c_int(), c_ssize_t()
    list_devices(_MOST_DEVICES, devices, byref(count))
    numbers = {}
    for number in range(count.value):
        if ask(devices[number], _EGL_CUDA_DEVICE_NV, byref(ordinal)):
            numbers[ordinal.value] = number
    return numbers[min(numbers)] if numbers else None


if __name__ == "__main__" and (found := _first_gpu()) is not None:
    print(found)
