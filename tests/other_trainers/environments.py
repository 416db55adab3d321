"""New virtual environments, which see nothing of the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder], check=True)

    def python(self, *arguments, **variables):
        """Run its Python, and return what that printed."""
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin/python", *map(str, arguments)]
        run = subprocess.run(
            command, env=inherited | variables, cwd=self.folder, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
        return run.stdout

    def install(self, *arguments):
        self.python("-m", "pip", "install", "--quiet", "--no-compile", *arguments)

    def versions(self):
        listed = json.loads(self.python("-m", "pip", "list", "--format=json"))
        return {each["name"].replace("_", "-"): each["version"] for each in listed}
