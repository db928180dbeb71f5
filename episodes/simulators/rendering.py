"""Rendering without a display: through EGL on a GPU, and through OSMesa on CPUs."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_ssize_t, c_void_p

NO_RENDERER = (
    "this node cannot render: it has neither a GPU with EGL (libEGL.so.1 and NVIDIA's "
    "libEGL_nvidia.so.0) nor OSMesa (libOSMesa.so.8)"
)
_EGL_CUDA_DEVICE_NV = 0x323A
_MOST_DEVICES = 64


def render_without_display() -> None:
    """Chooses how this process renders, unless the user has. Call it before MuJoCo is imported."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # for pygame
    os.environ.setdefault("LP_NUM_THREADS", "0")  # each simulator has about one core
    if "MUJOCO_GL" in os.environ:
        return
    if (device := _egl_device()) is not None:
        os.environ["MUJOCO_GL"] = "egl"
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", str(device))
    else:
        os.environ["MUJOCO_GL"] = "osmesa" if _library("libOSMesa.so.8") else "disable"


def renderer_name() -> str:
    device = os.environ.get("MUJOCO_EGL_DEVICE_ID", "0")
    names = {"egl": f"EGL on its device {device}", "osmesa": "OSMesa", "disable": "nothing"}
    return names.get(os.environ["MUJOCO_GL"], os.environ["MUJOCO_GL"])


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _egl_device() -> int | None:
    """EGL's number for this process's first GPU. EGL lists all of a node's, in its own order."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not (egl := _library("libEGL.so.1")):
        return None
    egl.eglGetProcAddress.argtypes, egl.eglGetProcAddress.restype = [c_char_p], c_void_p
    addresses = [egl.eglGetProcAddress(b"eglQueryDevice%sEXT" % n) for n in (b"s", b"Attrib")]
    if not all(addresses):
        return None
    list_devices = ctypes.CFUNCTYPE(c_int, c_int, POINTER(c_void_p), POINTER(c_int))(addresses[0])
    ask = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_ssize_t))(addresses[1])
    devices, count, ordinal = (c_void_p * _MOST_DEVICES)(), c_int(), c_ssize_t()
    list_devices(_MOST_DEVICES, devices, byref(count))
    for number in range(count.value):
        if ask(devices[number], _EGL_CUDA_DEVICE_NV, byref(ordinal)) and ordinal.value == 0:
            return number
    return None
