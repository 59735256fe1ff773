backbone:
  name: backbone
  # One of timm.list_pretrained().
  network: vit_small_patch14_dinov2.lvd142m
  # A commit, branch or tag on the Hugging Face Hub. null is a fixed commit for the network above,
  # and the latest for any other. The model file records the commit.
  revision: null
  # The side of the view in pixels. null is the first of 168, 160, 192, 224 and the network's own
  # size that suits its patches.
  size: null
  # The side of the view, as a multiple of the longer side of the mean shape.
  span: 1.7
  # Average with the features of the mirror image.
  mirror: false
  components: 10
  weight: 1.0
