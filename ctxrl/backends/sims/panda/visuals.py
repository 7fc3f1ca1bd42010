"""Compiling a scene without its looks, for episodes that no camera sees.

Textures and visual meshes are most of a scene's loading time and memory, and take no part in its physics.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock
from xml.etree import ElementTree

from robosuite.utils.binding_utils import MjSim


def strip_visuals(xml: str) -> str:
    scene = ElementTree.fromstring(xml)
    for geom in scene.iter("geom"):
        # Only group 0 gives bodies their mass. The geom itself stays, because robosuite looks it up.
        if geom.get("mesh") and (geom.get("group"), geom.get("contype"), geom.get("conaffinity")) == (
            "1",
            "0",
            "0",
        ):
            del geom.attrib["mesh"]
            geom.attrib.update(type="sphere", size="0.001")
    needed = {geom.get("mesh") for geom in scene.iter("geom")}
    for assets in scene.iter("asset"):
        for asset in list(assets):
            if asset.tag == "texture" or (asset.tag == "mesh" and asset.get("name") not in needed):
                assets.remove(asset)
            asset.attrib.pop("texture", None)
    return ElementTree.tostring(scene, encoding="unicode")


@contextlib.contextmanager
def without_visuals() -> Iterator[None]:
    """robosuite compiles inside its constructor, before its own hook for this can be set."""
    compile_scene = MjSim.from_xml_string
    with mock.patch.object(MjSim, "from_xml_string", lambda xml: compile_scene(strip_visuals(xml))):
        yield
