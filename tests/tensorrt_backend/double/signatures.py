"""Holds a double to the real bindings, whose docstrings list each method's overloads."""

import functools
import re

_OVERLOAD = re.compile(r"^(?:\d+\. )?\w+\(self: [\w.]+(?:, (.*))?\) -> ", re.MULTILINE)
_PARAMETER = re.compile(r"(\w+): ([\w.]+)(?:\[[^\]]*\])?( = )?")
_BUILTIN = {
    "SupportsInt": int,
    "Buffer": (bytes, memoryview),
    "Sequence": (list, tuple),
    "str": str,
    "tuple": tuple,
    "list": list,
}


def overloads(method):
    """For each overload, its parameters' type names and whether each has a default."""
    found = _OVERLOAD.findall(method.__doc__)
    assert found, f"no signature in {method.__doc__!r}"
    return [
        [(kind.rpartition(".")[2], bool(default)) for _, kind, default in _PARAMETER.findall(text)]
        for text in found
    ]


def _accepts(parameters, arguments):
    def matches(argument, kind):
        if kind in _BUILTIN:
            return isinstance(argument, _BUILTIN[kind])
        return kind in (base.__name__ for base in type(argument).__mro__)

    required = sum(not has_default for _, has_default in parameters)
    return required <= len(arguments) <= len(parameters) and all(
        matches(argument, kind) for argument, (kind, _) in zip(arguments, parameters, strict=False)
    )


def _checked(method, real_method):
    signatures = overloads(real_method)

    @functools.wraps(method)
    def call(self, *arguments):
        # Not a TypeError, which the backend would take for a null result.
        assert any(_accepts(each, arguments) for each in signatures), (
            f"{method.__qualname__} takes {signatures}, not {arguments!r:.200}"
        )
        return method(self, *arguments)

    return call


def like(module):
    """Decorates a class that stands for its namesake in `module`.

    It may have no public name that the real one lacks, and each call must fit a real overload.
    """

    def decorate(double):
        real = getattr(module, double.__name__)
        constructible = "(self: " in (real.__init__.__doc__ or "")
        for name, member in list(vars(double).items()):
            if not name.startswith("_") or (name == "__init__" and constructible):
                assert hasattr(real, name), f"{real.__name__} has no '{name}'"
                if callable(member):
                    setattr(double, name, _checked(member, getattr(real, name)))
                else:
                    assert isinstance(getattr(real, name), property), f"'{name}' is a method"

        def set_attribute(self, name, value):
            assert name.startswith("_") or hasattr(real, name), f"{real.__name__} has no '{name}'"
            object.__setattr__(self, name, value)

        double.__setattr__ = set_attribute
        return double

    return decorate
