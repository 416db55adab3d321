"""Each module here adds its commands in `register(app)`, and imports services only inside them."""

import importlib
import pkgutil

import typer


def register_modules(package: str, app: typer.Typer) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}").register(app)
