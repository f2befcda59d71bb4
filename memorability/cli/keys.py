"""The `keys` commands. They modify the store directly, so a running service applies changes immediately."""

from json import dumps
from typing import Annotated

import typer

from memorability.cli.commands import StrictTyper
from memorability.cli.flags import STORE_SETTINGS, JsonOption, add_setting_options
from memorability.cli.output import print_table
from memorability_core.api_keys import ApiKeyRepository
from memorability_core.progress_bar import stderr
from memorability_core.settings import Settings
from memorability_core.store import open_store

commands = StrictTyper(
    help="Manage named API keys. Each key can access only the data submitted with it.", no_args_is_help=True
)
KeyNameArgument = Annotated[str, typer.Argument(help="Name of the key's owner, such as `editors`.")]


@commands.command("create")
@add_setting_options(*STORE_SETTINGS)
def create_key(settings: Settings, name: KeyNameArgument, json: JsonOption = False) -> None:
    """Create a key and print it. It cannot be retrieved later."""
    keys = ApiKeyRepository(open_store(settings))
    is_first_key = not keys.has_any_key()
    secret, replaces_revoked_key = keys.create_key(name)
    print(dumps({"name": secret.partition(".")[0], "key": secret}) if json else secret)
    stderr.print("Keep it now: only its hash is stored.")
    if replaces_revoked_key:
        stderr.print("It replaces the revoked key of this name, and sees what that key sent.")
    if is_first_key:
        stderr.print("From now on every request needs a key. Only the main key sees the earlier jobs.")


@commands.command("list")
@add_setting_options(*STORE_SETTINGS)
def list_keys(settings: Settings, json: JsonOption = False) -> None:
    """List each key's name, creation time and revocation time."""
    keys = ApiKeyRepository(open_store(settings)).list_keys()
    if json:
        for key in keys:
            print(key.model_dump_json(include={"name", "created_at", "revoked_at"}))
    else:
        rows = [
            [
                key.name,
                *(
                    f"{timestamp:%Y-%m-%d %H:%M}" if timestamp else ""
                    for timestamp in (key.created_at, key.revoked_at)
                ),
            ]
            for key in keys
        ]
        print_table(["name", "created (UTC)", "revoked"], rows)


@commands.command("revoke")
@add_setting_options(*STORE_SETTINGS)
def revoke_key(settings: Settings, name: KeyNameArgument) -> None:
    """Revoke a key. Its jobs are not deleted."""
    ApiKeyRepository(open_store(settings)).revoke_key(name)
    stderr.print("Revoked.")
