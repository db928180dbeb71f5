"""The table of robot policies, and `read_policy`, which recognises a folder in LeRobot's form.

To add one, subclass `PolicyFolder` in `types` and `RobotPolicy` in `networks`, and list it here.
Nothing that this imports needs torch, so the login node can ask a folder about its sizes.
"""

from pathlib import Path

from ...config.errors import BadInput
from ..lora.initial import SETTINGS
from ..tensors.headers import read_settings
from .folder import CONFIG, PolicyFolder
from .types.openvla import OpenVlaFolder
from .types.pi05 import Pi05Folder
from .types.small_flow import SmallFlowFolder
from .types.smolvla import SmolVlaFolder

__all__ = ["PolicyFolder", "read_policy"]

POLICIES: dict[str, type[PolicyFolder]] = {
    "smolvla": SmolVlaFolder,
    "pi05": Pi05Folder,
    "openvla_oft": OpenVlaFolder,
    "small_flow": SmallFlowFolder,
}


def read_policy(folder: Path) -> PolicyFolder:
    """Raises BadInput for a policy that cannot be trained. Its weights need not be there yet."""
    settings = read_settings(folder / CONFIG)
    if "type" not in settings and "vision_backbone_id" in settings:
        raise BadInput(f"{folder} is OpenVLA's own. Convert it first: see docs/robot-policies.md.")
    if (folder / SETTINGS).exists():
        raise BadInput(f"{folder} is an adapter. Merge it into its policy with peft first.")
    if (name := str(settings.get("type"))) not in POLICIES:
        found = f"a policy of the type {name!r}" if "type" in settings else "no LeRobot policy"
        raise BadInput(f"{folder} holds {found}. slurmrl trains these: {', '.join(POLICIES)}.")
    try:
        return POLICIES[name](folder, settings)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise BadInput(f"{folder}: the settings of this {name} cannot be read: {cause}") from None
