"""The packages of the images without torch follow from pyproject.toml and constraints.txt."""

import tomllib
from importlib.metadata import requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

HEAVY = {"numba", "peft", "torch", "transformers"}
OLDEST = {"python_version": "3.11", "python_full_version": "3.11.0"}


def pins(path):
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(line.partition("==")[0]): line for line in lines}


def applies(requirement, extras, python):
    marker = requirement.marker
    return not marker or any(marker.evaluate({"extra": extra, **python}) for extra in ("", *extras))


def closure(requirements, extras=()):
    """All that they bring with them, less what only the heavy packages do."""
    found = set()
    for each in map(Requirement, requirements):
        if each.name in HEAVY:
            continue
        if applies(each, extras, {}):
            found |= {canonicalize_name(each.name), *closure(requires(each.name) or (), each.extras)}
        elif applies(each, extras, OLDEST):
            found.add(canonicalize_name(each.name))
    return found


def needed_names(root):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    return closure([*project["dependencies"], *project["optional-dependencies"]["s3"]])


def test_the_list_is_complete_and_has_the_pinned_versions(pytestconfig):
    root = pytestconfig.rootpath
    light = pins(root / "deploy/requirements-light.txt")
    pinned = pins(root / "constraints.txt")
    assert [pinned.get(name, name) for name in needed_names(root) - light.keys()] == [], "add these"
    for_all = {line for line in light.values() if not Requirement(line).marker}
    assert for_all - set(pinned.values()) == set(), "give these the versions of constraints.txt"
    assert not HEAVY & light.keys()
