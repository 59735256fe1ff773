import torch

from ageflow.linalg.batched import count_distinct_samples


def test_count_distinct_samples_ignores_copies_rounding_and_masked_samples():
    indices = torch.randint(50, (200,))
    samples = torch.randn(50, 4)[indices] + 1e-7 * torch.randn(200, 4)
    sample_mask = torch.arange(200) < torch.tensor([[200], [30], [1], [0]])
    expected = [len(indices[mask].unique()) for mask in sample_mask]
    assert count_distinct_samples(sample_mask, samples).tolist() == expected
