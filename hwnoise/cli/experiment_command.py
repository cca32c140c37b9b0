"""Commands whose options are generated from an experiment's settings."""

import functools
import operator
from dataclasses import make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Union, get_args, get_origin

import typer
from typer.core import TyperCommand

from hwnoise.cli.options import open_named_device
from hwnoise.cli.output import show_progress

if TYPE_CHECKING:
    from pathlib import Path

    from hwnoise.experiments.base import Experiment

_OPTION_TYPES = [option for scalar in (bool, int, float, str) for option in (scalar, scalar | None)]


class ExperimentCommand(TyperCommand):
    """Adds an option for each scalar setting that the command's function does not declare itself.

    The values reach the function as the dict `context.obj`. The experiment is imported on first use, so that
    `hwnoise --help` stays fast.
    """

    experiment_name: ClassVar[str]

    @classmethod
    def bind_experiment(cls, name: str) -> type[ExperimentCommand]:
        return type(cls.__name__, (cls,), {"experiment_name": name})

    @functools.cached_property
    def experiment(self) -> type[Experiment]:
        from hwnoise.experiments.registry import get_experiment

        return get_experiment(self.experiment_name)

    @functools.cached_property
    def _setting_options(self) -> list[Any]:
        from hwnoise.core.keywords import describe_fields

        declared = {parameter.name for parameter in self.params}
        descriptions = describe_fields(self.experiment.settings_type)
        fields = [
            (
                name,
                Annotated[option_type, typer.Option(help=descriptions.get(name))],
                ... if field.is_required() else field.default,
            )
            for name, field in self.experiment.get_settings_model().model_fields.items()
            if name not in declared and (option_type := _strip_constraints(field.annotation)) in _OPTION_TYPES
        ]
        options = typer.Typer(add_completion=False)
        options.command()(make_dataclass("Options", fields, kw_only=True))
        return typer.main.get_command(options).params

    def get_params(self, ctx: Any) -> list[Any]:
        return [*self._setting_options, *super().get_params(ctx)]

    def invoke(self, ctx: Any) -> Any:
        ctx.obj = {option.name: ctx.params.pop(option.name) for option in self._setting_options}
        return super().invoke(ctx)


def _strip_constraints(annotation: Any) -> Any:
    """Return `float | None` for `Annotated[float, ...] | None`; the experiment validates the value."""
    if get_origin(annotation) is Union:
        return functools.reduce(operator.or_, map(_strip_constraints, get_args(annotation)))
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def run_experiment(
    context: typer.Context,
    device: str,
    seed: int | None,
    assignments: list[str] | None,
    out: Path | None,
    **settings: Any,
) -> Experiment:
    """Run the experiment of an `ExperimentCommand` with its generated options and `settings`."""
    assert isinstance(context.command, ExperimentCommand)
    with open_named_device(device, seed, assignments) as device_instance, show_progress():
        return context.command.experiment.start(device_instance, context.obj | settings, out)
