"""The run's page: served live by the trainer, and written as report.html. It only reads the run folder."""

import html
from pathlib import Path
from typing import TYPE_CHECKING

from judgeloop_common.files import write_atomically

if TYPE_CHECKING:
    from fastapi import FastAPI


def _summary(run_dir: Path) -> str:
    path = run_dir / "summary.json"
    return f"<!doctype html><pre>{html.escape(path.read_text() if path.exists() else 'starting')}</pre>"


def write_report(run_dir: Path) -> Path:
    """Write report.html, whole or not at all. Blocks."""
    write_atomically(run_dir / "report.html", _summary(run_dir))
    return run_dir / "report.html"


def add_routes(app: "FastAPI", run_dir: Path) -> None:
    """Serve the live page at `/`."""
    from fastapi.responses import HTMLResponse

    app.get("/", include_in_schema=False)(lambda: HTMLResponse(_summary(run_dir)))
