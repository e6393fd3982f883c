# The exact 100 nearest training images of each of Fashion-MNIST's test images, against which an
# approximate index can be measured.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/ground_truth.yaml
output: runs/ground_truth
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: neighbours
    run: knn
    queries: data/fashion_mnist_test.zarr
    data: data/fashion_mnist_train.zarr
    k: 100
