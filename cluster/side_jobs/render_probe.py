"""The part of `doctor` that renders a frame as a simulator would, and prints what has drawn it."""

import os

from ...episodes.simulators.rendering import (
    NO_EGL,
    NO_RENDERER,
    can_render,
    render_without_display,
    wastes_gpu,
)

_RED_BALL = """
<mujoco><worldbody><light pos="0 0 3"/><geom size="1" rgba="1 0 0 1"/></worldbody></mujoco>
"""


def describe_rendering() -> str:
    render_without_display()
    if not can_render():
        return f"nothing, since {NO_RENDERER}"
    import mujoco
    from OpenGL import GL

    model = mujoco.MjModel.from_xml_string(_RED_BALL)
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    with mujoco.Renderer(model, 64, 64) as renderer:
        renderer.update_scene(data)
        red, green, _ = map(int, renderer.render()[32, 32])
        drawer = GL.glGetString(GL.GL_RENDERER).decode()
    if red < green + 50:
        raise RuntimeError(f"{drawer} does not draw what it is given")
    device = os.environ.get("MUJOCO_EGL_DEVICE_ID")
    way = os.environ["MUJOCO_GL"] + (f" on its device {device}" if device else "")
    return f"through {way}, with {drawer}" + (f". {NO_EGL}" if wastes_gpu() else "")


if __name__ == "__main__":
    try:
        print(describe_rendering())
    except Exception as error:  # on standard error, the complaints of MuJoCo's cleanup would follow
        print(f"{type(error).__name__}: {error}")
        raise
