"""Changing a module as soon as it is imported, so that a process pays only for the libraries that it uses."""

import importlib.abc
import pkgutil
import sys


class AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, installers, stand_ins):
        self.installers = installers
        self.stand_ins = stand_ins

    def find_spec(self, name, path, target=None):
        if name not in self.installers and name not in self.stand_ins:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module):
                execute(module)
                self.change(module)

            spec.loader.exec_module = execute_and_change
        return spec

    def change(self, module):
        for installer in self.installers.get(module.__name__, ()):
            pkgutil.resolve_name(f"emulator.{installer}")(module)
        for name, stand_in in self.stand_ins.get(module.__name__, {}).items():
            getattr(module, name)  # fails if the library has renamed it
            setattr(module, name, pkgutil.resolve_name(f"emulator.{stand_in}"))
