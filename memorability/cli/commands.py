"""Typer subclasses that reject a repeated single-value option. By default, Typer uses the last value."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption


class _StrictCommand(TyperCommand):
    """Command that reports a usage error if a single-value option occurs more than once."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, occurrence_count in Counter(parameters).items():
            if (
                occurrence_count > 1
                and isinstance(parameter, TyperOption)
                and not (parameter.multiple or parameter.is_flag)
            ):
                ctx.fail(f"{parameter.opts[0]} was given {occurrence_count} times, and takes only one value.")
        return super().parse_args(ctx, args)


class StrictTyper(typer.Typer):
    """Typer application that registers every command as a `_StrictCommand`."""

    def command[F: Callable[..., Any]](self, name: str | None = None, **options: Any) -> Callable[[F], F]:
        return super().command(name, cls=_StrictCommand, **options)
