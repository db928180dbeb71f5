import subprocess

import pytest
import warm


@pytest.fixture(autouse=True)
def warm_children(monkeypatch):
    """Each submission prepares its data in a child, which would import transformers anew."""
    monkeypatch.setattr(subprocess, "Popen", warm.Popen)
