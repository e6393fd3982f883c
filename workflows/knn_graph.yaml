# The 15 nearest other images of each of Fashion-MNIST's 60,000 training images.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/knn_graph.yaml
output: runs/knn_graph
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: graph
    run: knn_graph
    data: data/fashion_mnist_train.zarr
    k: 15
    recall: 0.99
