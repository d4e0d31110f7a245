"""Runs the program that SPARSETILE_CLI names, or else the one beside this Python or on PATH."""

import os
import shutil
import subprocess
import sysconfig

import pytest


class Program:
    def __init__(self, path, folder):
        self.path = path
        self.folder = folder

    def run(self, *arguments, **environment):
        return subprocess.run(
            [self.path, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def succeed(self, *arguments, **environment):
        done = self.run(*arguments, **environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refuse(self, cause, *arguments, **environment):
        """Bad input gets status 2 and one line that names the cause, and changes no file."""
        before = self._files()
        done = self.run(*arguments, **environment)
        assert done.returncode == 2, done.stderr
        (line,) = done.stderr.splitlines()
        assert cause in line
        assert self._files() == before

    def _files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def program_path():
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    path = os.environ.get("SPARSETILE_CLI") or shutil.which("sparsetile", path=folders)
    if not path:
        pytest.skip("SPARSETILE_CLI is not set, and sparsetile is not on PATH")
    return os.path.abspath(path)


@pytest.fixture
def cli(program_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Program(program_path, tmp_path)


@pytest.fixture(scope="session")
def card(program_path):
    info = subprocess.run([program_path, "info"], capture_output=True, text=True, check=True)
    if "cuda: available" not in info.stdout:
        give_up = pytest.fail if os.environ.get("SPARSETILE_REQUIRE_GPU") == "1" else pytest.skip
        give_up(next(line for line in info.stdout.splitlines() if line.startswith("cuda:")))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("card")
    return request.param
