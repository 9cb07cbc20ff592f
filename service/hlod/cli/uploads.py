"""Defines `hlod upload`."""

from typing import Annotated

import typer

import hlod
from hlod.cli import flags
from hlod.cli.session import open_session


def upload(
    files: Annotated[list[str], typer.Argument(help="Safetensors or NumPy files, or folders", show_default=False)],
    server: flags.Server = None,
    retries: flags.Retries = 6,
) -> None:
    """Upload a model's tensors, and print their references as JSON. Running it again resumes."""
    with open_session() as session, hlod.Client(server, retries=retries) as client:
        session.print_json({name: tensor.ref for name, tensor in client.upload_model(*files).items()})
