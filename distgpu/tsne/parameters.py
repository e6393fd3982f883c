"""Check `TSNE`'s parameters, and turn them into the schedule of one descent."""

from collections.abc import Mapping
from typing import Any

from distgpu.backend.metrics import INNER_PRODUCT
from distgpu.checks import require_choice, require_integer, require_number, require_seed
from distgpu.distances.choices import distance_for
from distgpu.tsne.descent import EXAGGERATED_STEPS, Schedule
from distgpu.tsne.repulsion import METHODS

STARTS = "pca", "random"
MOST_COMPONENTS, MOST_TREE_COMPONENTS = 32, 3
LEAST_AUTO_RATE = 50.0


def check_parameters(given: Mapping[str, Any]) -> None:
    require_choice("method", given["method"], METHODS)
    require_integer("n_components", given["n_components"], 1, MOST_COMPONENTS)
    if given["n_components"] > MOST_TREE_COMPONENTS and given["method"] != "exact":
        raise ValueError(f"n_components above {MOST_TREE_COMPONENTS} needs method='exact'.")
    require_number("perplexity", given["perplexity"], above_zero=True)
    require_number("early_exaggeration", given["early_exaggeration"], least=1)
    if given["learning_rate"] != "auto":
        require_number("learning_rate, if not auto,", given["learning_rate"], above_zero=True)
    require_number("min_grad_norm", given["min_grad_norm"])
    require_number("angle", given["angle"], most=1)
    require_integer("max_iter", given["max_iter"], EXAGGERATED_STEPS)
    require_integer("n_iter_without_progress", given["n_iter_without_progress"], -1)
    require_seed(given["random_state"])
    if given["metric"] != "precomputed":
        require_distances(given["metric"])
    if given["metric_params"]:
        raise ValueError("metric_params is not supported. Fit a knn_graph that has those instead.")
    if (init := given["init"]) is None or isinstance(init, str):
        require_choice("init, if not an array,", init, STARTS)


def require_distances(metric: str) -> None:
    distance_for(metric, 2)
    if metric == INNER_PRODUCT.name:
        raise ValueError("t-SNE needs distances, which metric='inner_product' is not. Use cosine.")


def schedule_for(given: Mapping[str, Any], n_rows: int) -> Schedule:
    exaggeration, rate = float(given["early_exaggeration"]), given["learning_rate"]
    return Schedule(
        exaggeration,
        max(n_rows / exaggeration / 4, LEAST_AUTO_RATE) if rate == "auto" else float(rate),
        int(given["max_iter"]),
        int(given["n_iter_without_progress"]),
        float(given["min_grad_norm"]),
        given["method"],
        float(given["angle"]),
    )
