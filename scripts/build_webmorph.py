"""Learn WebMorph's 189 landmarks from the London Set, on top of the shipped landmarker."""

import argparse

import safetensors.torch

from ageflow.data.batches import BatchRunner
from ageflow.data.fingerprints import compute_fingerprints, merge_fingerprints
from ageflow.locate.scheme import get_scheme_path
from ageflow.locate.scheme_fitting import transfer_landmarker
from ageflow.model.storage import load_model
from ageflow.training.config import make_config
from ageflow.training.loading import read_dataset
from ageflow.utils.device import CPU

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("london", help="the London Set's photos and .tem files")
data = read_dataset(parser.parse_args().london, make_config().data)
source = load_model("shipped", networks=False).landmarker
landmarker = transfer_landmarker(source, data.faces, BatchRunner(CPU), seed=0)
landmarker.set_lines(data.lines)
landmarker.trained_on = merge_fingerprints(source.trained_on, compute_fingerprints(data.faces))
state = {name: tensor.contiguous() for name, tensor in landmarker.get_scheme_state().items()}
safetensors.torch.save_file(state, get_scheme_path("webmorph"))
