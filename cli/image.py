"""Making container images."""

from pathlib import Path
from typing import Annotated

import typer

from ..cluster.containers.images import TOOLS, make_image
from ..cluster.containers.recipes import read_recipe

app = typer.Typer(help="Build or import a container image.", no_args_is_help=True)
Out = Annotated[Path, typer.Argument(metavar="OUT", help="The new .sqsh or .sif file.")]
Tool = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"{', '.join(TOOLS)}. Default: the first that can do it."),
]


@app.command()
def build(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="cuda, rocm, cpu, or a Dockerfile.")
    ],
    out: Out,
    base: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="A name or a file, in place of its base.")
    ] = None,
    tool: Tool = None,
) -> None:
    """Build an image that has slurmrl's dependencies."""
    steps = read_recipe(recipe)
    _report(out, make_image(base or steps.base, out, steps, tool))


@app.command("import")
def import_(
    source: Annotated[
        str, typer.Argument(metavar="IMAGE", help="docker://NAME, or a .sqsh, .sif or .tar file.")
    ],
    out: Out,
    tool: Tool = None,
) -> None:
    """Turn an existing image into a file that offline nodes can run."""
    _report(out, make_image(source, out, tool=tool))


def _report(out: Path, tool: str) -> None:
    print(f"Made {out} with {tool}. To use it, set cluster.container.image or pass --container.")
