# The data's own splits, from a `split` column or from subdirectories. Validation photos select
# settings, stop fine-tuning and calibrate. Only test photos are scored, and `train` never sees them.
name: predefined
