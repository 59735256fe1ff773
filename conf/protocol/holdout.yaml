name: holdout
# The fraction of the subjects, not of the photos, that is tested.
test_share: 0.2
