"""Rendering on the run's own card. EGL numbers cards in its own order, and ignores CUDA_VISIBLE_DEVICES."""

import ctypes
import logging
import os

from ctxrl.backends import gpus
from ctxrl.core.errors import UsageError

log = logging.getLogger(__name__)

EGL_EXTENSIONS, EGL_DEVICE_UUID = 0x3055, 0x335C


def follow_claimed_card() -> None:
    """Call it before the first context is made. Left alone, robosuite takes CUDA's number for EGL's."""
    if os.environ.get("MUJOCO_GL") != "egl":
        return
    devices, wanted = identities(), os.environ.get(gpus.RENDER_ON)
    if given := os.environ.get("MUJOCO_EGL_DEVICE_ID"):
        if devices and not (given.isdecimal() and int(given) < len(devices)):
            raise UsageError(
                f"MUJOCO_EGL_DEVICE_ID is {given}, but EGL's devices here are 0 to {len(devices) - 1}; "
                "set it to one of those, or unset it"
            )
        return
    if wanted and wanted not in devices:
        log.warning("EGL offers no device for %s, so frames are rendered on its first device", wanted)
    os.environ["MUJOCO_EGL_DEVICE_ID"] = str(devices.index(wanted) if wanted and wanted in devices else 0)


def identities() -> list[str | None]:
    """Of EGL's devices, in its order: a card's UUID, `SOFTWARE`, or None if it will not say."""
    from mujoco.egl import egl_ext as egl

    pointer, number = ctypes.c_void_p, ctypes.c_int
    read_text = ctypes.CFUNCTYPE(ctypes.c_char_p, pointer, number)
    read_bytes = ctypes.CFUNCTYPE(ctypes.c_uint, pointer, number, number, pointer, pointer)

    def identity(device: ctypes.c_void_p) -> str | None:
        extensions = (
            read_text(egl.eglGetProcAddress("eglQueryDeviceStringEXT"))(device, EGL_EXTENSIONS) or b""
        )
        if b"EGL_MESA_device_software" in extensions:
            return gpus.SOFTWARE
        if b"EGL_EXT_device_persistent_id" not in extensions:
            return None
        found, query = ctypes.create_string_buffer(16), egl.eglGetProcAddress("eglQueryDeviceBinaryEXT")
        read_bytes(query)(device, EGL_DEVICE_UUID, len(found), found, ctypes.byref(number()))
        return gpus.card_name(found.raw)

    return [identity(ctypes.cast(device, pointer)) for device in egl.eglQueryDevicesEXT()]
