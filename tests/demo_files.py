"""Small demonstration files, with the quirks of the programs that write real ones."""

import json

import h5py
import numpy as np

from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import open_store
from ctxrl.pipeline.commands import StoreExportOptions, StoreImportOptions

OSC = {"type": "OSC_POSE", "output_max": [0.05, 0.05, 0.05, 0.5, 0.5, 0.5], "control_delta": True}


def write_file(path, demos, first=0, **attributes):
    """Each demo is a dict of its arrays, with its attributes under `attrs`."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        for name, value in attributes.items():
            data.attrs[name] = json.dumps(value) if isinstance(value, dict) else value
        for number, demo in enumerate(demos, first):
            group = data.create_group(f"demo_{number}")
            group.attrs.update(demo.get("attrs", {}))
            group.update({name: rows for name, rows in demo.items() if name != "attrs"})
    return str(path)


def robomimic_file(path, demos, controller=OSC, name="Reach", first=0, **options):
    arguments = {"robots": "Panda", "controller_configs": controller, **options}
    return write_file(
        path, demos, first, total=9999, env_args={"env_name": name, "type": 1, "env_kwargs": arguments}
    )


def counting_demo(steps=4, **extra):
    """Row t of everything holds t."""
    rows = np.arange(steps, dtype=float)[:, None]
    return {"actions": rows.repeat(7, 1), "states": rows.repeat(9, 1), "obs/robot0_pos": rows} | extra


def imported(*files, **options):
    """The result of `store import`, and the episodes."""
    result = StoreImportOptions(files=list(map(str, files)), **options).run()
    return result, episodes_of(result["path"])


def exported(store, **options):
    return StoreExportOptions(store=str(store), **options).run()["path"]


def episodes_of(path):
    store = open_store(Artifact.open(path))
    return [store.read(summary, images=True) for summary in store.summaries()]
