"""Train the networks that plain gradient descent cannot."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so importing ravine costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
