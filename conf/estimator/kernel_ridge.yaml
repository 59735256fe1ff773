name: kernel_ridge
# The maximum number of kernel centers. The model file stores their codes.
centres: 2000
