# Clusters Fashion-MNIST's 60,000 training images, and then assigns its 10,000 test images.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/fashion_mnist.yaml
output: runs/fashion_mnist
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: clusters
    run: kmeans
    data: data/fashion_mnist_train.zarr
    n_clusters: 100
  - name: test_images
    run: predict
    model: $clusters
    data: data/fashion_mnist_test.zarr
