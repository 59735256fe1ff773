name: two_fold
