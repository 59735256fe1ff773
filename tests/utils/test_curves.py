import torch

from ageflow.utils.curves import (
    CurveRecorder,
    is_recording_curves,
    pause_curves,
    record_curve,
    use_curve_recorder,
)


def test_curve_recorder_averages_finite_values_over_problems_and_calls():
    with use_curve_recorder(recorder := CurveRecorder()):
        record_curve("loss", torch.tensor([[4.0, 2.0], [8.0, torch.nan]]))
        record_curve("loss", torch.tensor([3.0, 1.0, 0.5]))
        with pause_curves():
            assert not is_recording_curves()
            record_curve("loss", torch.tensor([100.0]))
    assert recorder.compute_means() == {0: {"loss": 5.0}, 1: {"loss": 1.5}, 2: {"loss": 0.5}}


def test_curve_recorder_subsamples_long_curve_up_to_last_step():
    with use_curve_recorder(recorder := CurveRecorder()):
        record_curve("loss", torch.arange(15_001.0))
    means = recorder.compute_means()
    assert len(means) <= 1000
    assert max(means) == 15_000
    assert all(values == {"loss": step} for step, values in means.items())
