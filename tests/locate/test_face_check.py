import torch

from ageflow.locate.face_check import MIN_LIKENESS, FaceCheck


def create_check():
    return FaceCheck().fit(*(0.1 * torch.randn(2, 40, 30)))


def test_face_check_loads_state_without_classifier():
    check, patterns, loaded = create_check(), torch.randn(5, 30), FaceCheck()
    state = check.state_dict()
    loaded.load_state_dict({k: v for k, v in state.items() if k not in FaceCheck.optional_buffers})
    assert not loaded.has_classifier()
    assert loaded(patterns).equal(check(patterns))


def test_classifier_decides_acceptance_and_keeps_ranking():
    check, patterns = create_check(), 0.25 * torch.randn(200, 30)
    patterns[:, 0] = torch.tensor([0.0, 1.0]).repeat(100)
    before = check(patterns)
    check.hidden_weights, check.hidden_offsets = torch.eye(1, 30), torch.zeros(1)
    check.output_weights, check.output_offset = torch.tensor([[100.0]]), torch.tensor([-1.0])
    after = check(patterns)
    assert (after >= MIN_LIKENESS).tolist() == [False, True] * 100
    assert (after[1::2][before[1::2].argsort()].diff() >= 0).all()
    is_confident = before[1::2] > 0.1
    assert is_confident.any()
    assert after[1::2][is_confident].equal(before[1::2][is_confident])
