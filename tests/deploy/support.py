import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
VERSION = PYPROJECT["project"]["version"]
SUITE, PYTHON = "bookworm", "3.11"  # The Debian that the virtual machine and the container run, and its Python.


def output(*command, code=0, **options):
    """Both of the command's outputs."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def replaced(text, replacements):
    """Points a shipped file at a test's folders and ports."""
    for old, new in replacements.items():
        text = text.replace(old, str(new))
    return text


def download_wheels(folder, *extras):
    """Downloads all that pip needs to build and install the project on that Debian with no network."""
    project = PYPROJECT["project"]
    wanted = PYPROJECT["build-system"]["requires"] + project["dependencies"]
    wanted += [it for extra in extras for it in project["optional-dependencies"][extra]]
    # redis needs this on Debian's Python 3.11.2. pip would leave it out, since it goes by the Python that runs it.
    wanted.append("async-timeout")
    options = ["--quiet", "--only-binary=:all:", f"--python-version={PYTHON}", f"--dest={folder}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted], check=True)
