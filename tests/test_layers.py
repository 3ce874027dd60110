"""A folder of src/ includes only the folders that its CMakeLists.txt depends on."""

import os
import re
import shutil
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
ROLES = {"scheduler", "server", "worker"}


def find_violations(source: Path) -> list[str]:
    top = (source / "CMakeLists.txt").read_text()
    modules = re.search(r"foreach\(module ([^)]*)\)", top)[1].split()
    violations = []
    reach: dict[str, set[str]] = {}
    for module in modules:
        cmake = (source / module / "CMakeLists.txt").read_text()
        deps = set(re.findall(r"\bkv_(\w+)", re.search(r"\bDEPS\b[^)]*", cmake)[0]))
        violations += [f"{module} depends on {dep}" for dep in sorted(deps - reach.keys())]
        reach[module] = {module}.union(*(reach.get(dep, ()) for dep in deps))
        if module in ROLES:
            other_roles = sorted(reach[module] & ROLES - {module})
            violations += [f"{module} depends on {role}" for role in other_roles]
    # The compatibility libraries are not part of libkvstore, and lie above all of it.
    for layer in re.findall(r"add_subdirectory\((\w+)", top):
        reach[layer] = {layer, *modules}

    for file in sorted(path for path in source.rglob("*") if path.suffix in (".cc", ".cu", ".h")):
        name = file.relative_to(source)
        for header in re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', file.read_text(), re.M):
            path = os.path.normpath(name.parent / header) if header.startswith(".") else header
            if path.partition("/")[0] in reach.keys() - reach[name.parts[0]]:
                violations.append(f"{name} includes {header}")
    return violations


def test_no_layer_includes_one_above_it_and_no_role_another():
    assert find_violations(SOURCE) == []


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SOURCE, tmp_path / "src")


@pytest.mark.parametrize(
    ("folder", "header"),
    [
        ("base", "node/host.h"),
        ("van", "ndarray/access.h"),
        ("worker", "server/server.h"),
        ("server", "../scheduler/scheduler.h"),
        ("c_api", "compat/shim.h"),
    ],
)
def test_a_wrong_include_is_found(copy, folder, header):
    with (copy / "CMakeLists.txt").open("a") as file:
        file.write("add_subdirectory(compat)\n")
    (copy / folder / "wrong.h").write_text(f'#include "base/time.h"\n#include "{header}"\n')
    assert find_violations(copy) == [f"{folder}/wrong.h includes {header}"]


@pytest.mark.parametrize(("folder", "dep"), [("base", "node"), ("worker", "server")])
def test_a_wrong_dependency_is_found(copy, folder, dep):
    cmake = copy / folder / "CMakeLists.txt"
    cmake.write_text(cmake.read_text().replace("DEPS", f"DEPS kv_{dep}", 1))
    assert find_violations(copy) == [f"{folder} depends on {dep}"]
