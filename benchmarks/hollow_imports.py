"""Import a few modules of a training toolkit, without the rest of it or what that needs."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class _HollowType(ABCMeta):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _HollowType(name, (Hollow,), {})

    def __contains__(cls, item: object) -> bool:
        return False


class Hollow(metaclass=_HollowType):
    """Stands for any class, function, decorator or context that inference has no use for."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        pass

    def __call__(self, decorated: Any = None) -> Any:
        return decorated

    def __enter__(self) -> None:
        pass

    def __exit__(self, *failure: object) -> None:
        pass

    def is_adapter_available(self) -> bool:
        return False

    def is_access_enabled(self, model: object) -> bool:
        return False


class HollowImports(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes the modules under ``hollow`` hollow, but for those that start with one of ``real``.

    ``members`` are the names that a hollow module must give something real for.
    """

    def __init__(
        self, hollow: Sequence[str], real: Sequence[str], members: Mapping[str, object]
    ) -> None:
        self._hollow, self._real, self._members = tuple(hollow), tuple(real), members

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if not f"{name}.".startswith(tuple(f"{each}." for each in self._hollow)):
            return None
        if name.startswith(self._real):
            return None
        found = importlib.machinery.PathFinder.find_spec(name, path)
        spec = importlib.util.spec_from_loader(name, self, is_package=True)
        assert spec is not None
        spec.submodule_search_locations = (found and found.submodule_search_locations) or []
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        def member(name: str) -> object:
            if any(Path(folder, f"{name}.py").exists() for folder in module.__path__):
                raise AttributeError(name)  # it is a module, which the import then finds
            return self._members.get(name) or getattr(Hollow, name)

        module.__getattr__ = member

    def install(self) -> None:
        sys.meta_path.insert(0, self)
