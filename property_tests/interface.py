"""The public interface as plain data, and the changes to it that would break a program."""

import dataclasses
import functools
import importlib
import inspect
import typing

import typer

import widelimit
from widelimit.cli import app

MODULES = ("", ".testing", ".strategies", ".estimators", ".torch")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__", "__len__", "__bool__", "__array__")


def of_module(name):
    """Each public name, each member of a class, and the members of the classes that they give."""
    module, found = importlib.import_module(name), {}
    for public in module.__all__:
        value = getattr(module, public)
        if not inspect.isclass(value):
            found[public] = of_function(value)
            continue
        found[public] = _of_class(value)
        if not issubclass(value, BaseException):
            found[public] |= of_function(value)
        found |= _members(public, value)
    exported = [getattr(module, public) for public in module.__all__]
    for given in _classes_given_by(exported):
        if given.__name__ not in widelimit.__all__:
            found[given.__name__] = _of_class(given)
            found |= _members(given.__name__, given)
    return found


def of_function(function):
    """Parameters as [name, kind], and then the default if there is one."""
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if not name.startswith("_"):
            default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
            parameters.append([name, parameter.kind.name, *default])
    return {"parameters": parameters}


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("widelimit")


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return {f.name: f.type for f in dataclasses.fields(kind) if not f.name.startswith("_")}
    return {name: kind.__annotations__[name] for name in getattr(kind, "_fields", ())}


def _of_class(kind):
    bases = [base.__name__ for base in kind.__mro__ if base.__module__ == "builtins"]
    return {"bases": bases, "fields": list(_fields(kind))}


def _methods(kind):
    """Each method or property that we define, with its function."""
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") and name not in _SPECIAL_METHODS:
            continue
        if isinstance(member, property) and _is_ours(member.fget):
            yield name, member.fget, True
        elif isinstance(member, functools.cached_property):
            yield name, member.func, True
        elif inspect.isroutine(member) and _is_ours(member):
            yield name, member, False


def _members(owner, kind):
    members = {f"{owner}.{name}": {} for name in _fields(kind)}
    for name, function, is_property in _methods(kind):
        members[f"{owner}.{name}"] = {} if is_property else of_function(function)
    return members


def _classes_given_by(exported):
    """Such as `Trial`, which users hold without importing it."""
    annotations = []
    for value in exported:
        functions = [value]
        if inspect.isclass(value):
            annotations += _fields(value).values()
            functions = [function for _, function, _ in _methods(value)]
        annotations += [inspect.signature(function).return_annotation for function in functions]
    while annotations:
        annotation = annotations.pop()
        annotations += typing.get_args(annotation)
        if inspect.isclass(annotation) and _is_ours(annotation) and annotation not in exported:
            yield annotation


def of_commands(command=None, name="widelimit"):
    """Each command's parameters, as if its flags were keywords."""
    command, parameters = command or typer.main.get_command(app), []
    for parameter in command.params:
        default = [] if parameter.required else [repr(parameter.default)]
        if parameter.param_type_name == "argument":
            kind = "VAR_POSITIONAL" if parameter.nargs == -1 else "POSITIONAL_ONLY"
            parameters.append([parameter.name, kind, *default])
            continue
        kind = "SWITCH" if parameter.is_flag else "KEYWORD_ONLY"
        parameters += [[flag, kind, *default] for flag in parameter.opts + parameter.secondary_opts]
    found = {name: {"parameters": parameters}}
    for word, inner in getattr(command, "commands", {}).items():
        found |= of_commands(inner, f"{name} {word}")
    return found


def breaks(old, new):
    """What a program that was written against `old` would meet in `new`."""
    found = []
    for name, before in old.items():
        if name not in new:
            found.append(f"{name} is gone")
        else:
            found += [f"{name}: {change}" for change in _changes(before, new[name])]
    return found


def _changes(old, new):
    if ("parameters" in old) != ("parameters" in new) and "bases" not in old:
        yield "a method has become an attribute, or the reverse"
    elif "parameters" in old:
        yield from _changed_parameters(old["parameters"], new["parameters"])
    for base in old.get("bases", ()):
        if base not in new.get("bases", ()):
            yield f"it is no longer a {base}"
    if "tuple" in old.get("bases", ()) and old["fields"] != new.get("fields"):
        yield "it unpacks differently"


def _changed_parameters(old, new):
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(new)}
    for place, (name, kind, *default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        widened = new_kind == "POSITIONAL_OR_KEYWORD" and kind.endswith("_ONLY")
        if new_kind != kind and not widened:
            yield f"{name} was {kind} and is {new_kind}"
        elif kind in (*_POSITIONAL, "VAR_POSITIONAL") and new_place != place:
            yield f"{name} has moved"
        if default and new_default != default:
            yield f"the default of {name} was {default[0]}"
    for name, (_, kind, default) in now.items():
        if not default and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"
