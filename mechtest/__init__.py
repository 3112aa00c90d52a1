"""Claims about a model's internals, as pytest tests.

Every pytest run imports this file, so the names, which `__init__.pyi` lists, load on first use.
"""

import lazy_loader

from mechtest.core.collecting import paused as _paused

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _paused()(_load)
