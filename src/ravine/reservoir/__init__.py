"""Echo state networks: fixed random recurrent weights, and a linear readout that is fitted."""

import lazy_loader

# The names are listed in __init__.pyi, so that only the estimators pay for importing scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
