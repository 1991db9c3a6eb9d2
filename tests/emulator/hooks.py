"""Changing a module as soon as it is imported, so that a process pays only for the libraries that it uses."""

import importlib.abc
import sys
from collections import defaultdict


class AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self):
        self.hooks = defaultdict(list)  # by a module's name: functions that are called with the module

    def find_spec(self, name, path, target=None):
        if name not in self.hooks:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module):
                execute(module)
                for hook in self.hooks[name]:
                    hook(module)

            spec.loader.exec_module = execute_and_change
        return spec
