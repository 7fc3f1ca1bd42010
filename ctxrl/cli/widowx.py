import json
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

from ctxrl.cli.options import ARM_HELP, POSITIONAL, Text
from ctxrl.cli.output import table
from ctxrl.cli.serving import Prepared
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings, setting

Fault = Literal[
    "frozen-camera", "stale-camera", "silent-camera", "silence", "refusal", "blocked", "overload", "nan-state"
]


class HomeOptions(Settings):
    address: Annotated[Text | None, POSITIONAL] = setting(None, "widowx://HOST:PORT")
    arm: Path | None = setting(None, ARM_HELP)
    picture: Path | None = setting(None, "Save what the cameras see, as a PNG file.")


class StandInOptions(Settings):
    port: int = setting(0, "Port on 127.0.0.1. 0 takes any free one.", ge=0, le=65535)
    speed: float = setting(1.0, "How much faster than 5 Hz its clients may run.", ge=1, le=1000)
    fault: Fault | None = setting(
        None, "frozen-camera, stale-camera, silent-camera, silence, refusal, blocked, overload or nan-state."
    )
    fault_after: int = setting(3, "Steps before the fault. It lasts until the next run.", ge=0)
    log: Path | None = setting(None, "Append each command that it receives to this file, as a line of JSON.")


def home(options: HomeOptions) -> dict[str, Any]:
    """Set up the server, MOVE the arm to its start pose, and check its cameras."""
    import numpy as np
    from PIL import Image

    from ctxrl.backends.envs.widowx.arm import Arm
    from ctxrl.backends.envs.widowx.link import Link
    from ctxrl.backends.envs.widowx.rig import AXES, Rig, read_rig
    from ctxrl.core.files import atomic
    from ctxrl.core.protocols import View

    if options.picture and options.picture.suffix.lower() != ".png":
        raise UsageError(f"--picture must end in .png, and {options.picture} does not")
    rig, link = read_rig(options.arm) if options.arm else Rig(), Link(options.address or "")
    with link.held():
        arm = Arm(link, rig, View("pixels"))
        arm.connect()
        arm.home()
        obs = arm.reset(0, None)
    if options.picture:
        with atomic(options.picture.expanduser()) as temporary:
            Image.fromarray(np.hstack([obs[key] for key in rig.cameras])).save(temporary, "PNG")
    return {"state": dict(zip(AXES, arm.state().tolist(), strict=True))}


def show_state(result: dict[str, Any]) -> str:
    return "\n".join(table([[axis, f"{value:+.3f}"] for axis, value in result["state"].items()]))


def stand_in(options: StandInOptions) -> Prepared:
    """Serve a stand-in arm on loopback, to rehearse on. It prints its address."""
    from ctxrl.backends.envs.widowx.stand_in import StandIn

    file = options.log and options.log.expanduser().open("a", buffering=1)

    def record(command: dict[str, Any]) -> None:
        if file:
            print(json.dumps(command), file=file)

    server = StandIn(options.port, options.speed, options.fault, options.fault_after, record)
    return {"url": server.url}, lambda: server.serve(threading.Event())
