"""Puts a fault back: a listing that fails reads as an empty folder, and is believed."""

import os

from slurmrl.protocol import files


def list_names(folder):
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


files.list_names = list_names
files.exists = lambda path, polling=False: path.name in list_names(path.parent)
files.list_numbers = lambda folder, polling=False: sorted(
    int(name) for name in list_names(folder) if name.isdecimal()
)
