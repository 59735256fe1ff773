"""A SOM or 96 MLPs from a peer. Usage: estimators.py PEER DATA.npz. Prints one line of JSON."""

import itertools
import json
import sys
import time
import warnings

import numpy as np

SIDE, SOM_EPOCHS, MLP_EPOCHS = 20, 100, 500


def run_minisom(data):
    from minisom import MiniSom

    def fit(epochs):
        som = MiniSom(
            SIDE, SIDE, 22, sigma=SIDE, random_seed=0, sigma_decay_function="inverse_decay_to_one"
        )
        som.pca_weights_init(samples)
        som.train_batch_offline(samples, epochs)
        return som.get_weights()

    samples = data["codes"]
    return *time_fit(fit, SOM_EPOCHS), lambda units: compute_quantization_error(samples, units)


def run_torchsom(data):
    import torch
    from torchsom import SOM

    def fit(epochs):
        # Its fastest batch size: the whole set, until that no longer fits the CPU's cache.
        som = SOM(
            SIDE,
            SIDE,
            22,
            epochs=epochs,
            batch_size=2000,
            sigma=SIDE,
            sigma_decay_function="sig_inverse_decay_to_one",
            device="cpu",
        )
        som.initialize_weights(samples, mode="pca")
        som.fit(samples, verbose=False)
        return som.weights.detach().numpy()

    samples = torch.from_numpy(data["codes"])
    return *time_fit(fit, SOM_EPOCHS), lambda units: compute_quantization_error(
        data["codes"], units
    )


def run_scikit_learn(data):
    from sklearn.neural_network import MLPRegressor

    codes, ages, train_mask = data["codes"], data["ages"], data["train_mask"]
    inputs = (codes - codes[train_mask].mean(axis=0)) / codes[train_mask].std(axis=0)
    max_age = ages[train_mask].max()
    grid = list(itertools.product([10, 15, 20, 25], [0.2, 0.3], [0.5, 0.7, 0.9], range(4)))

    def fit(epochs):
        networks = [
            MLPRegressor(
                hidden_layer_sizes=(units,),
                activation="tanh",
                solver="sgd",
                alpha=1.0,
                batch_size=int(train_mask.sum()),
                learning_rate_init=rate,
                momentum=momentum,
                nesterovs_momentum=False,
                shuffle=False,
                max_iter=epochs,
                n_iter_no_change=epochs,
                random_state=seed,
            )
            for units, rate, momentum, seed in grid
        ]
        return [network.fit(inputs[train_mask], ages[train_mask] / max_age) for network in networks]

    def compute_mae(networks):
        estimates = (
            np.stack([network.predict(inputs[~train_mask]) for network in networks]).clip(0)
            * max_age
        )
        return np.abs(estimates - ages[~train_mask]).mean()

    return *time_fit(fit, MLP_EPOCHS), compute_mae


def time_fit(fit, epochs):
    fit(1)
    start = time.perf_counter()
    fitted = fit(epochs)
    return fitted, time.perf_counter() - start


def compute_quantization_error(samples, units):
    from scipy.spatial.distance import cdist

    return cdist(samples, units.reshape(SIDE * SIDE, -1)).min(axis=1).mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    peers = {"MiniSom": run_minisom, "torchsom": run_torchsom, "scikit-learn": run_scikit_learn}
    fitted, seconds, compute_error = peers[sys.argv[1]](dict(np.load(sys.argv[2])))
    print(json.dumps({"seconds": seconds, "error": float(compute_error(fitted))}))
