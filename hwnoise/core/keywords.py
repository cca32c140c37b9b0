"""Keywords that are declared once, in a TypedDict or a settings class, and shown by every function."""

import annotationlib
import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, get_args, get_type_hints, is_typeddict

from pydantic import BaseModel
from pydantic.fields import FieldInfo

_LINE_WIDTH = 100
_KEYWORDS_ENTRY = re.compile(r"^\*\*\w+\n(?:    .*\n)+", re.MULTILINE)


class _Keyword(NamedTuple):
    name: str
    annotation: str
    default: Any
    """`inspect.Parameter.empty` if the keyword is required, and `...` if the function selects a value."""
    description: str

    def build_parameter(self) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(self.name, kind, default=self.default, annotation=self.annotation)

    def format_entry(self) -> str:
        if self.default is inspect.Parameter.empty:
            suffix = ", required"
        elif self.default is None or self.default is ...:
            suffix = ", optional"
        else:
            suffix = f", default {_shorten_default(self.default)!r}".replace("Ellipsis", "...")
        text = textwrap.fill(self.description, _LINE_WIDTH, break_on_hyphens=False)
        type_name = self.annotation.removesuffix(" | None")
        return f"{self.name} : {type_name}{suffix}\n{textwrap.indent(text, '    ')}\n"


def _shorten_default(value: Any) -> Any:
    return (*value[:2], ..., value[-1]) if isinstance(value, tuple) and len(value) > 6 else value


@functools.cache
def describe_fields(declaration: type) -> dict[str, str]:
    """Return the description of each field of a TypedDict or a settings class, with the inherited ones.

    It is the string that follows the field in the source, or else the `description` of its `Field`.
    """
    descriptions = {
        name: text for name, field in _get_fields(declaration).items() if (text := field.description)
    }
    bases = vars(declaration).get("__orig_bases__", declaration.__bases__)
    for base in bases:
        if is_typeddict(base) or (isinstance(base, type) and BaseModel in base.__mro__[1:]):
            descriptions = describe_fields(base) | descriptions
    return descriptions | _read_field_docstrings(declaration)


def _read_field_docstrings(declaration: type) -> dict[str, str]:
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(declaration))).body[0]
    except OSError, TypeError, SyntaxError:  # a generated class, or an installation without sources
        return {}
    docstrings = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def _get_fields(declaration: type) -> dict[str, FieldInfo]:
    if issubclass(declaration, BaseModel):
        return declaration.model_fields
    hints = get_type_hints(declaration, include_extras=True)
    return {name: FieldInfo.from_annotation(hint) for name, hint in hints.items()}


def _list_keywords(options_type: Any, settings_types: tuple[type, ...]) -> list[_Keyword]:
    declarations = [(_get_fields(item), describe_fields(item)) for item in (options_type, *settings_types)]
    keywords = []
    for name, hint in get_type_hints(options_type).items():
        if name in getattr(options_type, "__required_keys__", ()):
            default: Any = inspect.Parameter.empty
        else:
            # A key that describes itself also states its default, which may differ from the settings class's.
            sources = declarations[:1] if name in declarations[0][1] else declarations
            fields = (fields[name] for fields, _ in sources if name in fields)
            default = next((field.default for field in fields if not field.is_required()), ...)
        description = next((texts[name] for _, texts in declarations if name in texts), "")
        annotation = re.sub(r"\b(?:[a-z_]\w*\.)+(?=\w)", "", annotationlib.type_repr(hint))
        annotation = annotation.replace("bool | bool", "bool")  # Python's and NumPy's
        keywords.append(_Keyword(name, annotation, default, description))
    return sorted(keywords, key=lambda keyword: keyword.default is not inspect.Parameter.empty)


def expand_keywords[Function: Callable[..., Any]](*settings_types: type) -> Callable[[Function], Function]:
    """Return a decorator that spells out `**options: Unpack[...]` for `help`, notebooks and the manual.

    Each key of the TypedDict becomes a parameter of the displayed signature, and an entry of the docstring in
    place of `**options`. A key without a default or a description takes that of the first of `settings_types`
    that has one. Calls are unaffected.
    """

    def expand_function(function: Any) -> Any:
        signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        *parameters, options = signature.parameters.values()
        hints = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
        keywords = _list_keywords(get_args(hints[options.name])[0], settings_types)
        # With several classes, a keyword applies to some calls only, so no value equals its omission.
        shown = [item._replace(default=...) for item in keywords] if len(settings_types) > 1 else keywords
        parameters += [keyword.build_parameter() for keyword in shown]
        function.__signature__ = signature.replace(parameters=parameters)
        _insert_entries(function, keywords)
        return function

    return expand_function


def expand_fields[Model: type[BaseModel]](settings_type: Model) -> Model:
    """Spell out the fields of a settings class in its signature, and in its docstring's `**settings`."""
    fields = _get_fields(settings_type)
    keywords = [keyword for keyword in _list_keywords(settings_type, ()) if keyword.name in fields]
    _insert_entries(settings_type, keywords)
    settings_type.model_rebuild()  # a deferred build would replace the signature
    settings_type.__signature__ = inspect.Signature([keyword.build_parameter() for keyword in keywords])
    return settings_type


def _insert_entries(target: Any, keywords: list[_Keyword]) -> None:
    if target.__doc__:  # None under python -OO
        entries = "".join(keyword.format_entry() for keyword in keywords)
        target.__doc__ = _KEYWORDS_ENTRY.sub(lambda _: entries, inspect.cleandoc(target.__doc__))
