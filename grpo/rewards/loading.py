"""Finding a user's reward function, and importing its file as Python would where it lies."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from megatron_bridge.errors import UserError


class RewardFile(NamedTuple):
    file: Path
    function: str

    @staticmethod
    def of(spec: str) -> "RewardFile | None":
        """From FILE.py:FUNCTION or FILE.py."""
        path, separator, function = spec.rpartition(".py:")
        if separator:
            return RewardFile(Path(f"{path}.py").absolute(), function)
        if spec.endswith(".py"):
            return RewardFile(Path(spec).absolute(), "compute_score")
        return None

    @property
    def import_root(self) -> Path:
        """The folder above its outermost package, or else its own."""
        folder = self.file.parent
        while (folder / "__init__.py").exists() and folder != folder.parent:
            folder = folder.parent
        return folder

    def load(self) -> Callable[..., Any]:
        if not self.file.is_file():
            raise UserError(f"The reward file {self.file} does not exist. Check the path.")
        module = self._import()
        function: Callable[..., Any] | None = getattr(module, self.function, None)
        if not callable(function):
            defined = ", ".join(name for name, value in vars(module).items() if inspect.isfunction(value))
            raise UserError(
                f"{self.file} has no function '{self.function}'. It has: {defined or 'none'}. Use FILE.py:FUNCTION."
            )
        return function

    def _import(self) -> ModuleType:
        """As a script, it finds its neighbours. As a member of a package, it finds that too."""
        if str(self.file.parent) not in sys.path[:2]:
            sys.path[:0] = dict.fromkeys([str(self.import_root), str(self.file.parent)])
        parts = self.file.with_suffix("").relative_to(self.import_root).parts
        name = ".".join(parts).removesuffix(".__init__")
        if self._is_found_as(name):
            return importlib.import_module(name)
        # Its name is taken, as that of math.py is, or is none that Python can import.
        name = "reward_" + self.file.stem.replace(".", "_")
        if name not in sys.modules:
            module_spec = importlib.util.spec_from_file_location(name, self.file)
            assert module_spec and module_spec.loader
            sys.modules[name] = importlib.util.module_from_spec(module_spec)
            module_spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def _is_found_as(self, name: str) -> bool:
        if "." in self.file.stem:
            return False
        try:
            module_spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return False
        return module_spec is not None and module_spec.origin == str(self.file)
