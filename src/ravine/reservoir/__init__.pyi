from .core import Ensemble as Ensemble
from .core import Reservoir as Reservoir
