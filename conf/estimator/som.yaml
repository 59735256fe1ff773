name: som
grid_size: 20
age_ranges: 12
learning_rate: 0.5
epochs: 100
lvq_epochs: 50
temperature: 0.25
soft: false
