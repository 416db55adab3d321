"""A launch's folder: all the code and settings that its jobs will run, however often they restart."""

import io
import shutil
import zipfile
from pathlib import Path

from judgeloop.launch.bundle import LaunchBundle
from judgeloop.launch.own_build import build_wheel
from judgeloop.launch.slurm.scripts import Scripts
from judgeloop_common.service.auth import is_loopback

MEMORY_FILE = "memory.json"
"""Where the check, which runs in the jobs' own Python, leaves the GiB that each service should ask for."""


def new_folder(launches: Path) -> Path:
    """Make a launch's folder. It is numbered, so that a dry run shows the paths of the launch after it."""
    launches.mkdir(parents=True, exist_ok=True)
    taken = max((int(path.name) for path in launches.iterdir() if path.name.isdecimal()), default=0)
    folder = launches / str(taken + 1)
    folder.mkdir()
    return folder


def write_snapshot(scripts: Scripts, python_script: str) -> None:
    recipe, folder = scripts.recipe, scripts.folder
    bundle = LaunchBundle(recipe, inputs=False)
    apart = [] if recipe.slurm.one_allocation else ["judge", "rollout"]
    for service in ("trainer", *apart):
        if is_loopback(bundle.settings[service]["host"]):
            bundle.settings[service]["host"] = "0.0.0.0"
    if apart and not recipe.discovery:
        bundle.settings["discovery"] = "discovery"
    for name, file in bundle.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / name)
    zipfile.ZipFile(io.BytesIO(build_wheel())).extractall(folder / "lib")
    texts = {"recipe.yaml": bundle.recipe_text(), "python.sh": python_script}
    texts |= {f"{job.role}.sbatch": scripts.sbatch(job) for job in scripts.jobs}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
