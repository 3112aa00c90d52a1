from .core.errors import (
    Inconclusive as Inconclusive,
    MechtestError as MechtestError,
    MechtestWarning as MechtestWarning,
    NotApplicable as NotApplicable,
    Unavailable as Unavailable,
)
from .core.estimate import Estimate as Estimate, exact as exact
from .core.evidence import Evidence as Evidence, Verdict as Verdict, all_of as all_of, any_of as any_of
from .graphs.series import GraphSeries as GraphSeries, graph_series as graph_series
from .graphs.spectrum import high_frequency_energy as high_frequency_energy
from .interventions.ablation import ablate as ablate, ablation_sweep as ablation_sweep
from .interventions.circuits import Circuit as Circuit
from .interventions.curve import Curve as Curve
from .interventions.directions import carry_direction as carry_direction, fit_direction as fit_direction
from .interventions.edge_sweep import EdgeSweep as EdgeSweep, edge_sweep as edge_sweep
from .interventions.editing import intervene as intervene
from .interventions.interchange import interchange_accuracy as interchange_accuracy
from .interventions.lasting import (
    Dose as Dose,
    add_direction as add_direction,
    beats_random_directions as beats_random_directions,
    dose_response as dose_response,
    project_out as project_out,
)
from .interventions.patching import patch as patch, patch_sweep as patch_sweep
from .interventions.paths import patch_path as patch_path, path_sweep as path_sweep
from .interventions.profile import profile as profile
from .interventions.rivals import beats_random as beats_random
from .interventions.steering import Steering as Steering, steer as steer
from .measurements.answers import Answers as Answers, Graphs as Graphs, ask as ask
from .measurements.attention import attention_sweep as attention_sweep
from .measurements.attribution import Attribution as Attribution, attribute as attribute
from .measurements.deciding import decide as decide
from .measurements.dictionaries import Features as Features, Fidelity as Fidelity
from .measurements.energy import Energy as Energy, aggregation_energy as aggregation_energy
from .measurements.expected import answer_score as answer_score
from .measurements.layers import separability_by_layer as separability_by_layer
from .measurements.lens import logit_lens as logit_lens
from .measurements.predictions import kl_divergence as kl_divergence, loss as loss, top1_agreement as top1_agreement
from .measurements.probes import probe as probe, probe_sweep as probe_sweep
from .measurements.replies import Rate as Rate, model_judge as model_judge, reply_rate as reply_rate
from .measurements.scores import (
    accuracy as accuracy,
    logit_diff as logit_diff,
    require_accuracy as require_accuracy,
    score as score,
)
from .measurements.sweep import Sweep as Sweep
from .measurements.views import (
    AttentionMap as AttentionMap,
    attention_map as attention_map,
    lens_table as lens_table,
    strongest_texts as strongest_texts,
)
from .model.loading import load_model as load_model
from .model.model import Model as Model
from .model.swapping import swap_layers as swap_layers
from .model.weights import HeadWeights as HeadWeights, NeuronWeights as NeuronWeights, weights as weights
from .plugin.attaching import attach as attach
from .plugin.for_all import for_all as for_all
from .plugin.marker import claim as claim
from .plugin.spanning import Measurements as Measurements
from .prompts.materials import material as material
from .prompts.pair import Pair as Pair
from .prompts.pairs import Pairs as Pairs
from .prompts.questions import Question as Question, Questions as Questions
from .prompts.texts import Text as Text, Texts as Texts
from .results.sources import Source as Source
from .runtime.kinds.toy import save_toy as save_toy
from .sites.directions import Direction as Direction
from .sites.edges import Edge as Edge
from .sites.features import Feature as Feature
from .stats.means import mean as mean, paired_ratio as paired_ratio, proportion as proportion
from .stats.pooling import Pooled as Pooled, pool as pool, size_slope as size_slope
from .stats.ranks import mann_whitney as mann_whitney
from .stats.resampling import bootstrap as bootstrap
from .stats.routes import Profile as Profile, same_mechanism as same_mechanism
from .stats.separability import LayerSeparability as LayerSeparability, separability as separability
from .stats.similarity import SimilarityMap as SimilarityMap, similarity as similarity, similarity_map as similarity_map
from .stats.trends import trend as trend
