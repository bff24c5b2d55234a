from .model import LanguageModel as LanguageModel
from .model import load as load
from .probes import probe as probe
from .scoring import Score as Score
from .trainer import train as train
