import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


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
