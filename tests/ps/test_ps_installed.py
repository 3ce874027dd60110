"""The program of docs/guides/migrating.md, built and run as it says, against an installation."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.release_only

PAGE = (Path(__file__).parents[2] / "docs/guides/migrating.md").read_text()


def snippet(language):
    (text,) = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    return text


def run(*command, cwd=None, **variables):
    env = {name: text for name, text in os.environ.items() if name != "LD_LIBRARY_PATH"} | variables
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ps_install")
    run("cmake", "--install", build_dir, "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def library(prefix):
    (path,) = prefix.rglob("libkvstore_ps.so")
    return path


@pytest.fixture(scope="module")
def project(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ps_project")
    (folder / "sum.cc").write_text(snippet("cpp"))
    (folder / "CMakeLists.txt").write_text(snippet("cmake"))
    path = f"{prefix / 'bin'}:{os.environ['PATH']}"
    output = run("sh", "-ec", snippet("sh"), cwd=folder, PREFIX=str(prefix), PATH=path)
    (folder / "output").write_text(output)
    return folder


def pkg_config(library, option):
    folder = str(library.parent / "pkgconfig")
    return shlex.split(run("pkg-config", option, "kvstore-ps", PKG_CONFIG_LIBDIR=folder))


def test_the_page_s_program_runs(project):
    lines = re.findall(r"\[worker .*", (project / "output").read_text())
    assert sorted(lines) == [f"[worker {rank}] 2 4" for rank in range(2)]


def test_pkg_config_links_it(project, library):
    (compiled,) = project.rglob("sum.cc.o")
    run("g++", compiled, *pkg_config(library, "--libs"), "-o", project / "linked")
    assert str(library.parent) in run("ldd", project / "linked")


@pytest.mark.parametrize("option", ["-I", "-idirafter"])
def test_a_program_s_own_dmlc_logging_wins_wherever_it_is(library, tmp_path, option):
    (tmp_path / "dmlc").mkdir()
    (tmp_path / "dmlc" / "logging.h").write_text("#define CHECK(condition) their_check\n")
    (tmp_path / "use.cc").write_text('#include "ps/ps.h"\nCHECK(1)\n')
    flags = [option, tmp_path, *pkg_config(library, "--cflags")]
    assert run("g++", "-E", "-P", *flags, tmp_path / "use.cc").split()[-1] == "their_check"


def test_the_library_exports_only_ps_lite_s_names_and_needs_no_blas(library):
    listing = run("nm", "--dynamic", "--defined-only", "--demangle", library)
    symbols = [line.split(" ", 2)[2] for line in listing.splitlines()]
    assert "ps::Postoffice::Get()" in symbols
    assert [symbol for symbol in symbols if not re.match(r"ps::|.* for dmlc::Error", symbol)] == []
    assert not re.search("blas|libcu", run("readelf", "--dynamic", library))
