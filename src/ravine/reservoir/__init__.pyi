from .classifier import ESNClassifier as ESNClassifier
from .core import Ensemble as Ensemble
from .core import Reservoir as Reservoir
from .generator import ESNGenerator as ESNGenerator
from .readouts import RLS as RLS
from .readouts import Ridge as Ridge
from .regressor import ESNRegressor as ESNRegressor
