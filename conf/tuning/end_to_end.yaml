# An epoch draws as many faces as the training set has, in proportion to their weights.
epochs: 20
# Stop after this many epochs without a lower validation error.
patience: 5
# The fraction of the subjects that is held out for validation, unless the data has a val split.
held_out: 0.15
# On each device.
batch_size: 32
# AdamW's learning rates; 0 freezes a component. All but the backbone's are relative to the
# magnitude of the tensor. The backbone's is that of its last layer.
rates:
  head: 0.003
  subspaces: 0.0003
  landmarks: 0.001
  backbone: 0.00005
# Each layer of the backbone has this fraction of the next layer's learning rate.
layer_decay: 0.87
# For the backbone's matrices.
weight_decay: 0.01
# The fraction of the backbone's layers, from the first, that is frozen.
frozen_share: 0.25
# Update the statistics of the batch norms in the layers that are not frozen.
batch_norm: false
# Validate and keep an exponential moving average of the weights with this decay; 0 is none.
ema_decay: 0
# Mirroring, color jitter, pose jitter and the degradations.
augment: true
# mild: low resolution, JPEG artifacts and noise. strong: more of those, and blur, dim light, masks,
# sunglasses, patches and tight crops; calibration then includes degraded views.
degradation: mild
# The deviation of the random shift, scale and rotation, relative to the size of the face.
jitter: 0.01
# A model to distill (a file, or shipped), and its weight against a face's own label.
teacher: null
teacher_weight: 0.5
# The rank at which the backbone's weight deltas are stored; null is full rank in 4 bits.
rank: null
# Store the whole backbone in half precision instead, so that loading downloads nothing.
embed: false
# The closed-form start is fitted on at most this many faces.
start_photos: 4000
# The backbone runs in bfloat16: auto where that is faster, mixed always, full never.
precision: auto
# More than 1 is DDP, on that many GPUs or CPU processes.
devices: 1
# The number of batches that threads gather ahead, if the crops do not fit on the GPU.
workers: 0
# For checkpoints and logs. The commands use their --out.
folder: null
seed: ${seed}
