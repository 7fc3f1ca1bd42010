"""Setting up a WidowX arm, and standing in for one."""

import json
import threading
from typing import Any

import numpy as np
from PIL import Image

from ctxrl.backends.robots.widowx.config import AXES
from ctxrl.backends.robots.widowx.driver import WidowX
from ctxrl.backends.robots.widowx.stand_in import StandIn
from ctxrl.core.errors import UsageError
from ctxrl.core.files import atomic
from ctxrl.core.protocols import View
from ctxrl.pipeline.commands import WidowxHomeOptions, WidowxStandInOptions
from ctxrl.pipeline.options import ReadyServer


def widowx_home(options: WidowxHomeOptions) -> dict[str, Any]:
    if options.picture and options.picture.suffix.lower() != ".png":
        raise UsageError(f"--picture must end in .png, and {options.picture} does not")
    driver = WidowX(options.address)
    driver.configure(options.arm, {})
    with driver.drive(View("pixels"), dry_run=False) as arm:
        arm.connect()
        arm.home()
        obs = arm.reset(0, None)
    if options.picture:
        with atomic(options.picture.expanduser()) as temporary:
            Image.fromarray(np.hstack([obs[key] for key in driver.config.cameras])).save(temporary, "PNG")
    return {"state": dict(zip(AXES, arm.state().tolist(), strict=True))}


def widowx_stand_in(options: WidowxStandInOptions) -> ReadyServer:
    file = options.log and options.log.expanduser().open("a", buffering=1)

    def record(command: dict[str, Any]) -> None:
        if file:
            print(json.dumps(command), file=file)

    server = StandIn(options.port, options.speed, options.fault, options.fault_after, record)
    return {"url": server.url}, lambda: server.serve(threading.Event())
