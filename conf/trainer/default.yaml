# auto, cpu or gpu. --device sets this and `gpu`.
accelerator: auto
# The index of the first CUDA device. With null, the jobs of a sweep share out the GPUs.
gpu: null
# Faces per batch in warping, feature extraction and prediction (--batch-size). null is automatic.
batch_size: null
# The directory for logs and profiles. null is the command's --out.
default_root_dir: null
# The other keys are arguments of Lightning's Trainer: see docs/lightning.md, or --cfg job.
