"""Changes another library's module when it is imported, so that we need not import it ourselves."""

from __future__ import annotations

import copy
import sys
from types import ModuleType
from typing import Any, Callable


class _Watcher:
    """On sys.meta_path, it adds an action to the loading of each module that has one."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[ModuleType], None]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        load = spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            self.actions[name](module)

        spec.loader = copy.copy(spec.loader)  # one loader may serve many modules
        spec.loader.exec_module = load_and_act
        return spec


_watcher = _Watcher()


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module `name` now, if it is imported, and whenever it is loaded."""
    _watcher.actions[name] = action
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
