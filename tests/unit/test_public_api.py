"""Every name and argument here is a promise. Adding one is a decision; removing one is a break."""

import dataclasses
import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

ADAPTERS = (
    *("aiohttp", "asgi", "grpc", "httpx", "httpx2"),
    *("opentelemetry", "prometheus", "redis", "requests"),
)
PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def describe(name, item):
    if not inspect.isclass(item):
        yield name + signature(item)
    elif issubclass(item, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in item)
    else:
        has_own_init = inspect.isfunction(item.__init__) and not getattr(item, "_is_protocol", 0)
        yield name + (signature(item.__init__) if has_own_init else "")
        fields = item.__dataclass_fields__ if dataclasses.is_dataclass(item) else ()
        ours = [base for base in item.__mro__ if base.__module__.startswith("aiobulkhead")]
        for member in sorted({member for base in ours for member in vars(base)} - {*fields}):
            if not member.startswith("_") or member in ("__aenter__", "__call__"):
                value = getattr(item, member)
                yield f"{name}.{member}" + (signature(value) if callable(value) else "")


def exports():
    for module_name in ("aiobulkhead", *(f"aiobulkhead.{adapter}" for adapter in ADAPTERS)):
        module = importlib.import_module(module_name)
        for name in sorted(module.__all__):
            yield f"{module_name}.{name}", getattr(module, name)


def public_api():
    for name, item in exports():
        yield from describe(name, item)


def test_the_public_api_is_the_one_that_was_promised():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_every_argument_is_named_in_its_docstring():
    unexplained = [
        (name, argument)
        for name, item in exports()
        if not isinstance(item, enum.EnumType)
        for argument in inspect.signature(item).parameters
        if argument not in ("args", "kwargs", *re.findall(r"\w+", inspect.getdoc(item)))
    ]
    assert unexplained == []


def test_every_other_module_is_private():
    package = Path(importlib.import_module("aiobulkhead").__file__).parent
    public = {path.stem for path in package.iterdir() if not path.name.startswith("_")}
    assert public == {*ADAPTERS, "py"}


def test_importing_the_package_loads_no_adapter_and_no_client():
    code = "import aiobulkhead, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {*ADAPTERS, "prometheus_client"} & {name.split(".")[-1] for name in loaded}
