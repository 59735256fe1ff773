name: mlp
hidden_units: 15
learning_rate: 0.2
momentum: 0.7
weight_decay: 1.0
epochs: 500
seed: ${seed}
