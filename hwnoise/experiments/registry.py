"""Lookup of result types and experiments in the entry-point group `hwnoise.experiments`.

An entry's name is a run file's `kind`, or another name that `sweep` and `compare` accept.
"""

import functools

from hwnoise.core.entry_points import list_entry_points, load_entry_point
from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.experiments.base import Experiment
from hwnoise.runfile.result import Result


def find_result_type(name: str) -> type[Result] | None:
    result_type: type[Result] | None = load_entry_point("experiment", name, type)
    return result_type


@functools.cache  # a sweep calls this for every point
def get_experiment(name: str) -> type[Experiment]:
    if (result_type := find_result_type(name)) is None or not issubclass(result_type, Experiment):
        raise build_unknown_name_error(
            "experiment", name, filter(_is_experiment, list_entry_points("experiment"))
        )
    return result_type


def _is_experiment(name: str) -> bool:
    try:
        return issubclass(find_result_type(name) or Result, Experiment)
    except InputError:  # a broken entry point must not hide the error about another name
        return False
