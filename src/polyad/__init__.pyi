from . import plot as plot
from .analysis.certificate import Certificate as Certificate
from .analysis.certificate import certify as certify
from .analysis.conditioning import coherence as coherence
from .analysis.conditioning import optimal_weights as optimal_weights
from .analysis.cramer_rao import cramer_rao_bound as cramer_rao_bound
from .analysis.index import PerformanceIndex as PerformanceIndex
from .analysis.index import factor_match_score as factor_match_score
from .analysis.index import performance_index as performance_index
from .analysis.simulation import simulate as simulate
from .analysis.synthetic import add_noise as add_noise
from .analysis.synthetic import random_model as random_model
from .errors import ConvergenceWarning as ConvergenceWarning
from .errors import DegeneracyWarning as DegeneracyWarning
from .errors import InputError as InputError
from .fitting.cp import cp as cp
from .fitting.results import CPFit as CPFit
from .fitting.results import TuckerFit as TuckerFit
from .fitting.tucker import tucker as tucker
from .io.loading import LabelledTensor as LabelledTensor
from .io.loading import load as load
from .models.cp import CPModel as CPModel
from .models.tucker import TuckerModel as TuckerModel
from .solvers.loop import Status as Status

__version__: str
