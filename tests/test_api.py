"""The top-level API."""

import inspect
import subprocess
import sys

import pytest

import ageflow
from ageflow.model.face_model import FaceModel


@pytest.mark.parametrize("name", sorted(set(ageflow.__all__) - {"AgeflowError"}))
def test_public_name_has_signature_and_docstring(name):
    value = getattr(ageflow, name)
    assert name in dir(ageflow)
    assert inspect.signature(value).parameters
    assert inspect.getdoc(value)


def test_load_signature_resolves_return_type():
    assert inspect.signature(ageflow.load).return_annotation is FaceModel


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="predict"):
        _ = ageflow.predict


def test_import_does_not_load_torch():
    program = "import sys, ageflow; dir(ageflow); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
