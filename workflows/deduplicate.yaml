# Marks each of Fashion-MNIST's 60,000 training images that nearly repeats an earlier one.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/deduplicate.yaml
output: runs/deduplicate
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: dedup
    run: find_duplicates
    data: data/fashion_mnist_train.zarr
    threshold: 0.99 # pixels are never negative, so even unlike images have high cosines
