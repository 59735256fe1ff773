"""Print a paper's tables in Markdown, with its figures beside ours on FG-NET."""

import argparse
from pathlib import Path

from ageflow.evaluation.evaluate import evaluate
from ageflow.training.config import make_config
from ageflow.training.loading import load_data

# Lanitis, Draganova and Christodoulou 2004, Table 1.
LANITIS = {
    "none": ("Global", {"quadratic": 5.04, "distance": 5.65, "mlp": 4.78, "som": 4.9}),
    "age": ("Age-specific", {"quadratic": 4.87, "distance": 5.02, "mlp": 4.52}),
    "appearance": ("Appearance-specific", {"quadratic": 4.61, "distance": 5.58, "mlp": 4.64}),
    "both": ("Both", {"quadratic": 3.82, "distance": 4.92, "mlp": 4.38}),
}
# Bukar, Ugail and Connah 2016: MAE and the share of errors within 10 years.
BUKAR_AGE = {
    ("sam", "quadratic"): ("sAM, sparse quadratic", "5.49", "85.3%"),
    ("sam", "linear"): ("sAM, least squares", "5.92", "83.0%"),
    ("aam", "quadratic"): ("AAM, quadratic", "7.57", "about 78%"),
    ("aam", "linear"): ("AAM, least squares", "10.01", "55.9%"),
    ("aam", "mlp"): ("AAM, MLP", "10.39", "about 60%"),
}
BUKAR_GENDER = {
    "sAM": ["76.65%", "64.0%", "84.0%", "91.6%", "87.0%", "87.2%", "71.4%", "42.9%"],
    "AAM": ["72.95%", *[""] * 7],
}


def compute_metrics(directory, *overrides):
    config = make_config(*overrides)
    return evaluate(load_data(directory, config), config).metrics


def print_row(*cells, heading=False):
    print(f"| {' | '.join(cells)} |", flush=True)
    if heading:
        print("|---" * len(cells) + "|")


def format_with_spread(metrics, name="mae"):
    spread = metrics.get(f"{name}_spread")
    return f"{metrics[name]:.2f}" + ("" if spread is None else f" ± {spread:.2f}")


def print_lanitis_table(directory, repeats):
    print_row("Hierarchy", "Estimator", "Paper", "ageflow", heading=True)
    for hierarchy, (title, cells) in LANITIS.items():
        for estimator, paper in cells.items():
            overrides = f"estimator={estimator}", f"hierarchy={hierarchy}", f"repeats={repeats}"
            metrics = compute_metrics(directory, "experiment=lanitis", "gender=none", *overrides)
            if estimator == "som":
                print_row(
                    title,
                    "som, range error",
                    f"{paper}",
                    format_with_spread(metrics, "range_error"),
                )
                print_row(title, "som, MAE", "", format_with_spread(metrics))
            else:
                print_row(title, estimator, f"{paper:.2f}", format_with_spread(metrics))


def print_bukar_tables(directory, repeats):
    headings = "MAE, paper", "MAE (95% interval)", "Within 10 years, paper", "Within 10 years"
    print_row("Model", *headings, "5-fold MAE", heading=True)
    genders = {}
    for (model, estimator), (title, mae, within) in BUKAR_AGE.items():
        overrides = f"experiment={model}", f"estimator={estimator}"
        lopo = genders[title[:3]] = compute_metrics(directory, *overrides)
        k_fold = compute_metrics(
            directory, *overrides, "protocol=kfold", "gender=none", f"repeats={repeats}"
        )
        mae_interval = "{:.2f} ({:.2f} to {:.2f})".format(lopo["mae"], *lopo["mae_interval"])
        print_row(
            title,
            mae,
            mae_interval,
            within,
            f"{lopo['cumulative_score']['10']:.1%}",
            format_with_spread(k_fold),
        )
    print()
    bands = genders["sAM"]["by_age_band"]
    print_row("Gender accuracy", "All", *(band["band"] for band in bands), heading=True)
    print_row("Photos", *(str(row["n"]) for row in [genders["sAM"], *bands]))
    for model, metrics in genders.items():
        accuracies = [row["gender_accuracy"] for row in [metrics, *metrics["by_age_band"]]]
        print_row(f"{model}, paper", *BUKAR_GENDER[model])
        print_row(
            f"{model}, ageflow",
            *("" if accuracy is None else f"{accuracy:.1%}" for accuracy in accuracies),
        )


if __name__ == "__main__":
    papers = {"lanitis": print_lanitis_table, "bukar": print_bukar_tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paper", choices=papers)
    parser.add_argument("fgnet", type=Path, help="FG-NET's directory")
    parser.add_argument("--repeats", type=int, default=5, help="splits, with seeds from 0")
    options = parser.parse_args()
    papers[options.paper](options.fgnet, options.repeats)
